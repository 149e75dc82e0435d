use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::FutureExt;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::testing::fixtures;

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).and(encoder.finish()).unwrap()
}

fn inflating(compressed: &[u8]) -> UpstreamBody {
    let room = InflaterRoom::take(&Account::unlimited()).unwrap();
    UpstreamBody::whole(Bytes::copy_from_slice(compressed)).inflated(room)
}

/// What comes out in each turn, and whether the body ends cleanly.
fn turns(mut body: UpstreamBody) -> (Vec<Vec<u8>>, bool) {
    let (mut turns, mut turn) = (Vec::new(), Vec::new());
    loop {
        match body.chunk().now_or_never() {
            None => turns.push(std::mem::take(&mut turn)),
            Some(Some(Ok(chunk))) => turn.extend(chunk),
            Some(end) => return ([turns, vec![turn]].concat(), end.is_none()),
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn members_come_out_whole_and_a_cut_inside_one_is_a_break(
        members in vec((vec(any::<u8>(), 1..40), 1..300usize), 1..5),
        cut in any::<prop::sample::Index>(),
    ) {
        let plain = Vec::from_iter(members.iter().map(|(pattern, times)| pattern.repeat(*times)));
        let members = Vec::from_iter(plain.iter().map(|member| gzip(member)));
        let (plain, compressed) = (plain.concat(), members.concat());
        let (whole, is_clean) = turns(inflating(&compressed));
        prop_assert!(is_clean && whole.concat() == plain);

        let cut = cut.index(compressed.len());
        let (part, is_clean) = turns(inflating(&compressed[..cut]));
        prop_assert!(plain.starts_with(&part.concat()));
        prop_assert_eq!(is_clean, (0..members.len()).any(|n| members[..n].concat().len() == cut));
    }
}

#[test]
fn what_is_not_gzip_or_fails_its_checksum_is_a_break() {
    let mut wrong_sum = gzip(b"event");
    let at = wrong_sum.len() - 5;
    wrong_sum[at] ^= 1;
    for body in [wrong_sum, b"plain".into(), [gzip(b"event"), b"plain".into()].concat()] {
        assert!(!turns(inflating(&body)).1);
    }
}

#[test]
fn a_member_that_ends_at_or_near_the_end_of_a_chunk_comes_out_whole() {
    for length in [CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK] {
        let (turns, is_clean) = turns(inflating(&gzip(&vec![7; length]).repeat(2)));
        assert!(is_clean && turns.concat() == vec![7; 2 * length]);
    }
}

#[test]
fn a_reply_that_inflates_a_thousandfold_takes_turns() {
    let (turns, is_clean) = turns(inflating(&gzip(&vec![0; 8 << 20])));
    assert!(is_clean && turns.iter().all(|turn| turn.len() <= WORK_PER_TURN + CHUNK));
    assert_eq!(turns.concat().len(), 8 << 20);
}

#[test]
fn bytes_that_give_nothing_are_cut_off_and_small_events_are_not() {
    let header = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0];
    let empty_blocks =
        [&header[..], &[0, 0, 0, 0xff, 0xff].repeat(4000), &gzip(b"")[10..]].concat();
    for body in [gzip(b"").repeat(1000), empty_blocks] {
        assert!(!turns(inflating(&body)).1);
    }
    assert!(turns(inflating(&gzip(b"{\"type\":\"BOOKMARK\"}\n").repeat(10_000))).1);
}

#[test]
fn nothing_is_held_between_members() {
    let budget = fixtures::budget(&fixtures::config(&serde_json::json!({})));
    let room = InflaterRoom::take(&budget.caller(&[0; 32])).unwrap();
    let mut body = UpstreamBody::whole(gzip(b"event").into()).inflated(room);
    assert!(body.chunk().now_or_never().flatten().is_some());
    assert_eq!(budget.shared.used(), COST);
    assert!(body.chunk().now_or_never().unwrap().is_none());
    assert_eq!(budget.shared.used(), 0);
}

#[test]
fn an_inflater_takes_no_more_than_its_cost() {
    let compressed = gzip(&vec![0; 1 << 20]);
    let mut body = inflating(&compressed);
    let weight = allocation_counter::measure(|| drop(body.chunk().now_or_never()));
    assert!((COST / 2..=COST).contains(&(weight.bytes_max as usize)), "{}", weight.bytes_max);
}
