//! What a server can do that no well-behaved one does. The integration tests show the rest, against
//! Go, h2, nghttp2 and nginx.

use std::task::{Context, Waker};

use bytes::Bytes;
use h2::Reason;
use http::{HeaderMap, Method};

use super::simulation::differential::{End, compare};
use super::simulation::{Simulation, conversation};
use crate::net::request::SendError;
use crate::net::wire::frame::*;

const OK: &[u8] = b"\x88";
/// 200, with `Content-Length: 2`.
const OK_TWO_BYTES: &[u8] = b"\x88\x0f\x0d\x012";
const WHOLE: u8 = END_HEADERS | END_STREAM;

type Frame<'a> = (u8, u8, u32, &'a [u8]);

fn bytes(frames: &[Frame<'_>]) -> Vec<u8> {
    let mut out = Vec::new();
    for (kind, flags, stream, payload) in frames {
        write(&mut out, *kind, *flags, *stream, payload);
    }
    out
}

fn after(frames: &[Frame<'_>]) -> Simulation {
    let mut simulation = Simulation::start();
    simulation.feed(&bytes(frames)).unwrap();
    simulation
}

/// The kind, flags and length of each frame that is waiting to be written.
fn sent(simulation: &mut Simulation) -> Vec<(u8, u8, usize)> {
    let output = simulation.session.take_output().unwrap_or_default();
    let mut frames = Vec::new();
    let note = |header: Header, _: &[u8]| {
        frames.push((header.kind, header.flags, header.length));
        Ok(())
    };
    FrameReader::default().read(&output, note).unwrap();
    frames
}

#[test]
fn every_legal_framing_gives_the_same_reply() {
    let framings: [&[Frame<'_>]; 4] = [
        &[(HEADERS, END_HEADERS, 1, OK_TWO_BYTES), (DATA, END_STREAM, 1, b"hi")],
        &[
            (HEADERS, PADDED | PRIORITY, 1, b"\x01\0\0\0\0\x10\x88\x0f\0"),
            (CONTINUATION, END_HEADERS, 1, b"\x0d\x012"),
            (DATA, PADDED | END_STREAM, 1, b"\x02hi\0\0"),
        ],
        &[
            (HEADERS, END_HEADERS, 1, b"\x08\x03103"),
            (0xfe, 0, 9, b"an extension"),
            (HEADERS, END_HEADERS, 1, OK),
            (DATA, 0, 1, b"h"),
            (DATA, 0, 1, b""),
            (DATA, 0, 1, b"i"),
            (HEADERS, WHOLE, 1, b"\0\x01a\x01b"),
        ],
        &[
            (HEADERS, END_HEADERS, 1, OK),
            (DATA, END_STREAM, 1, b"hi"),
            (RST_STREAM, 0, 1, &[0; 4]),
            (GOAWAY, 0, 0, &[0; 8]),
        ],
    ];
    for frames in framings {
        assert_eq!(after(frames).outcome(1), "200 [hi]", "{frames:?}");
        let [ours, h2] = compare(&bytes(frames));
        assert_eq!(ours, h2);
    }
    assert_eq!(after(&[(HEADERS, WHOLE, 3, OK_TWO_BYTES)]).outcome(3), "200 []");
}

#[test]
fn a_malformed_reply_fails_only_its_own_stream() {
    let cases: [(&[Frame<'_>], _); 7] = [
        (&[(DATA, 0, 1, b"x")], "outside its body"),
        (&[(HEADERS, WHOLE, 1, b"")], "no status"),
        (&[(HEADERS, END_HEADERS, 1, b"\x08\x03101")], "cannot end a request"),
        (&[(HEADERS, END_HEADERS, 1, b"\x88\x0f\x0d\x02+2")], "length is not valid"),
        (&[(HEADERS, WHOLE, 1, OK_TWO_BYTES)], "not as long"),
        (&[(HEADERS, END_HEADERS, 1, OK_TWO_BYTES), (DATA, END_STREAM, 1, b"h")], "cut off"),
        (&[(HEADERS, END_HEADERS, 1, OK_TWO_BYTES), (DATA, 0, 1, b"hi!")], "cut off"),
    ];
    for (frames, cause) in cases {
        let mut simulation = after(&[frames, &[(HEADERS, WHOLE, 3, OK)]].concat());
        let outcome = simulation.outcome(1);
        assert!(outcome.contains(cause), "{frames:?}: {outcome}");
        assert_eq!(sent(&mut simulation), [(RST_STREAM, 0, 4)]);
        assert_eq!(simulation.outcome(3), "200 []");
    }
}

#[test]
fn a_breach_of_the_protocol_ends_the_connection() {
    let large = vec![0; MAX_RECEIVED];
    let flood = [(DATA, 0, 1, &large[..]); 5];
    let cases: [(&[Frame<'_>], _); 10] = [
        (&[(HEADERS, WHOLE, 7, OK)], Reason::PROTOCOL_ERROR),
        (&[(PUSH_PROMISE, END_HEADERS, 1, &[0, 0, 0, 2])], Reason::PROTOCOL_ERROR),
        (&[(HEADERS, 0, 1, OK), (PING, 0, 0, &[0; 8])], Reason::PROTOCOL_ERROR),
        (&[(DATA, PADDED, 1, b"\x05x")], Reason::PROTOCOL_ERROR),
        (&[(HEADERS, WHOLE, 1, b"\xbe")], Reason::COMPRESSION_ERROR),
        (&[(SETTINGS, 0, 0, b"x")], Reason::FRAME_SIZE_ERROR),
        (&[(DATA, 0, 1, &vec![0; MAX_RECEIVED + 1])], Reason::FRAME_SIZE_ERROR),
        (&[(WINDOW_UPDATE, 0, 0, &MAX_U31.to_be_bytes())], Reason::FLOW_CONTROL_ERROR),
        (&[&[(HEADERS, END_HEADERS, 1, OK)], &flood[..]].concat(), Reason::FLOW_CONTROL_ERROR),
        (&[(HEADERS, 0, 1, OK), (CONTINUATION, 0, 1, &large)], Reason::ENHANCE_YOUR_CALM),
    ];
    for (case, (frames, code)) in cases.into_iter().enumerate() {
        let violation = Simulation::start().feed(&bytes(frames)).unwrap_err();
        assert_eq!(violation.0, code, "case {case}");
    }
}

#[test]
fn a_flood_of_frames_that_carry_nothing_ends_the_connection() {
    let frames: [Frame<'_>; 5] = [
        (PING, 0, 0, &[0; 8]),
        (SETTINGS, 0, 0, &[]),
        (GOAWAY, 0, 0, &[0, 0, 0, 5, 0, 0, 0, 0]),
        (DATA, 0, 1, &[]),
        (0xfe, 0, 0, &[]),
    ];
    for frame in frames {
        let mut simulation = after(&vec![frame; 5000]);
        let violation = simulation.feed(&bytes(&vec![frame; 6000])).unwrap_err();
        assert_eq!(violation.1, "it sends a flood of frames");
    }
}

#[test]
fn a_flood_on_a_stream_that_has_ended_or_in_large_frames_ends_the_connection() {
    let large = [OK, &[0x90; 16 << 10]].concat();
    let floods: [(Frame<'_>, usize); 6] = [
        ((DATA, 0, 1, b"x"), 70_000),
        ((DATA, PADDED, 1, &[0]), 11_000),
        ((HEADERS, WHOLE, 1, &large), 5),
        ((DATA, PADDED, 3, &[0]), 11_000),
        ((SETTINGS, 0, 0, &[0; 60_000]), 200),
        ((0xfe, 0, 0, &large), 700),
    ];
    for (case, (frame, count)) in floods.into_iter().enumerate() {
        let mut simulation = after(&[(HEADERS, WHOLE, 1, OK), (HEADERS, END_HEADERS, 3, OK)]);
        let violation = simulation.feed(&bytes(&vec![frame; count])).err();
        assert_eq!(violation.map(|v| v.1), Some("it sends a flood of frames"), "case {case}");
    }
}

#[test]
fn a_whole_window_may_still_arrive_on_a_stream_that_was_cancelled() {
    let mut simulation = Simulation::start();
    simulation.session.release(Some(1));
    let window = [(DATA, 0, 1, &[0; 16 << 10][..]); 64];
    simulation.feed(&bytes(&[&[(HEADERS, END_HEADERS, 1, OK)], &window[..]].concat())).unwrap();
    assert!(simulation.feed(&bytes(&window)).is_err());
}

#[test]
fn a_server_that_asks_for_answers_and_reads_none_is_dropped() {
    let mut simulation = Simulation::start();
    let pings = bytes(&[(PING, 0, 0, &[0; 8][..]); 1000]);
    let violation = (0..1000).find_map(|_| {
        simulation.session.renew_allowance();
        simulation.feed(&pings).err()
    });
    assert_eq!(violation.unwrap().1, "it sends, and does not read");
}

#[test]
fn a_connection_that_stops_taking_streams_is_not_kept() {
    assert!(after(&[(SETTINGS, 0, 0, &[0, 3, 0, 0, 0, 0])]).session.is_retired());
    assert!(!after(&[(SETTINGS, 0, 0, &[0, 3, 0, 0, 0, 1])]).session.is_retired());
}

#[test]
fn only_a_request_that_the_server_cannot_have_seen_counts_as_unprocessed() {
    let mut simulation = after(&[(GOAWAY, 0, 0, &[0, 0, 0, 3, 0, 0, 0, 0])]);
    assert_eq!(simulation.outcome(3), "waiting");
    assert!(simulation.outcome(5).contains("did not take"));
    let refused = simulation.open(&Method::GET, &HeaderMap::new());
    assert!(matches!(refused, Err(SendError::Unprocessed(_))));

    let mut simulation = Simulation::start();
    let queued = simulation.open(&Method::POST, &HeaderMap::new()).unwrap();
    simulation.session.end(Reason::NO_ERROR, &SendError::Lost("closed".into()));
    assert!(simulation.outcome(5).contains("before the cluster answered"));
    assert!(simulation.outcome(queued).contains("did not take"));
}

#[test]
fn a_cancelled_streams_headers_still_reach_the_table() {
    let mut simulation = Simulation::start();
    simulation.session.release(Some(1));
    let frames: [Frame<'_>; 3] = [
        (HEADERS, END_HEADERS, 1, b"\x48\x03418"),
        (DATA, 0, 1, b"late"),
        (HEADERS, WHOLE, 3, b"\xbe"),
    ];
    simulation.feed(&bytes(&frames)).unwrap();
    assert_eq!(simulation.outcome(3), "418 []");
}

#[test]
fn a_body_keeps_within_a_window_that_the_server_shrinks_and_grows() {
    let mut simulation = after(&[(SETTINGS, 0, 0, &[0, 4, 0, 0, 0, 3])]);
    let mut body = Bytes::from("0123456789");
    let cx = Context::from_waker(Waker::noop());
    let mut send = |frames: &[Frame<'_>]| {
        simulation.feed(&bytes(frames)).unwrap();
        let _ = simulation.session.poll_send(5, &mut body, true, &cx);
        Vec::from_iter(sent(&mut simulation).into_iter().filter(|frame| frame.0 == DATA))
    };
    assert_eq!(send(&[]), [(DATA, 0, 3)]);
    assert_eq!(
        send(&[(SETTINGS, 0, 0, &[0, 4, 0, 0, 0, 1]), (WINDOW_UPDATE, 0, 5, &[0, 0, 0, 2])]),
        []
    );
    assert_eq!(send(&[(WINDOW_UPDATE, 0, 5, &[0, 0, 0, 9])]), [(DATA, END_STREAM, 7)]);
}

#[test]
fn the_credential_is_sent_once_unless_the_server_keeps_no_table() {
    let lengths = |mut simulation: Simulation| {
        let token = "x".repeat(900).try_into().unwrap();
        let headers = HeaderMap::from_iter([(http::header::AUTHORIZATION, token)]);
        [(); 2].map(|()| {
            simulation.open(&Method::GET, &headers).unwrap();
            sent(&mut simulation).iter().find(|frame| frame.0 == HEADERS).unwrap().2
        })
    };
    assert_eq!(lengths(Simulation::start()), [928, 11]);
    assert_eq!(lengths(after(&[(SETTINGS, 0, 0, &[0, 1, 0, 0, 0, 0])])), [929, 928]);
}

#[test]
fn a_token_of_nine_kib_fits_in_the_eight_that_nginx_allows() {
    let mut random = fastrand::Rng::with_seed(1);
    let token: String = std::iter::repeat_with(|| random.alphanumeric()).take(9 << 10).collect();
    let headers = HeaderMap::from_iter([(http::header::AUTHORIZATION, token.try_into().unwrap())]);
    let mut simulation = Simulation::start();
    simulation.open(&Method::GET, &headers).unwrap();
    assert!(matches!(sent(&mut simulation)[0], (HEADERS, _, ..8192)));
}

#[test]
fn h2_agrees_on_how_each_stream_ends_and_on_which_may_be_sent_again() {
    use End::*;
    let refused = &[0, 0, 0, 7][..];
    let cancel = &[0, 0, 0, 8][..];
    let cases: [(&[Frame<'_>], _); 8] = [
        (
            &[(HEADERS, WHOLE, 1, OK), (HEADERS, WHOLE, 3, OK_TWO_BYTES)],
            [Some(Whole), Some(Whole), None],
        ),
        (
            &[(RST_STREAM, 0, 1, cancel), (RST_STREAM, 0, 5, refused)],
            [Some(Lost), None, Some(Unprocessed)],
        ),
        (&[(HEADERS, END_HEADERS, 5, OK), (RST_STREAM, 0, 5, refused)], [None, None, Some(Lost)]),
        (&[(HEADERS, WHOLE, 5, OK), (RST_STREAM, 0, 5, &[0; 4])], [None, None, Some(Whole)]),
        (
            &[(GOAWAY, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 0])],
            [None, Some(Unprocessed), Some(Unprocessed)],
        ),
        (
            &[
                (GOAWAY, 0, 0, &[0x7f, 255, 255, 255, 0, 0, 0, 0]),
                (GOAWAY, 0, 0, &[0, 0, 0, 3, 0, 0, 0, 0]),
            ],
            [None, None, Some(Unprocessed)],
        ),
        (
            &[(HEADERS, END_HEADERS, 1, OK_TWO_BYTES), (DATA, END_STREAM, 1, b"h")],
            [Some(Malformed), None, None],
        ),
        (&[(HEADERS, WHOLE, 1, b"\xbe")], [Some(Malformed); 3]),
    ];
    for (frames, ends) in cases {
        let [ours, h2] = compare(&bytes(frames));
        assert_eq!(ours, h2, "{frames:?}");
        assert_eq!(ours.streams.map(|seen| seen.end), ends, "{frames:?}");
    }
}

#[test]
fn h2_agrees_on_headers_from_a_table_that_changes_size_and_on_how_much_may_be_sent() {
    let frames: [Frame<'_>; 6] = [
        (HEADERS, WHOLE, 1, b"\x88\x40\x01a\x01b\x40\x01c\x01d"),
        (HEADERS, WHOLE, 3, b"\x3f\x09\x88\xbe"),
        (SETTINGS, 0, 0, &[0, 4, 0, 0, 0xff, 0xf0]),
        (WINDOW_UPDATE, 0, 0, &[0, 0, 1, 0]),
        (WINDOW_UPDATE, 0, 5, &[0, 0, 0, 20]),
        (HEADERS, END_HEADERS, 5, b"\x88\xbe"),
    ];
    let [ours, h2] = compare(&bytes(&frames));
    assert_eq!(ours, h2);
    assert_eq!(ours.uploaded, 0xfff0 + 20);
    assert_eq!(ours.streams[2].head.as_ref().unwrap().1["c"], "d");
}

#[test]
fn a_conversation_with_h2_completes_all_but_the_request_that_was_cancelled() {
    let script = include_bytes!("../../../fuzz/seeds/http2_conversation/four_requests");
    assert_eq!(conversation::run(script), 3);
}
