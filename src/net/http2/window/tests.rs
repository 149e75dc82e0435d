use super::*;
use crate::config::Limits;
use crate::net::budget::{Budget, Capacity};

const NEAR: LinkFit = LinkFit { largest: USUAL, is_far: false };
const WIDE_LINK: LinkFit = LinkFit { largest: WIDE, is_far: true };
const FAR: LinkFit = LinkFit { largest: LARGEST, is_far: true };

fn budget(mebibytes: usize) -> (Budget, Arc<Account>) {
    let capacity = Capacity { memory: mebibytes << 20, descriptors: 1024 };
    let budget = Budget::new(capacity, &Limits::default());
    let account = budget.caller(&[1; 32]);
    (budget, account)
}

fn fill(account: &Arc<Account>, need: Need) -> Vec<Charge> {
    std::iter::from_fn(|| account.charge(4096, need).ok()).collect()
}

fn opened(kind: WindowKind, account: &Arc<Account>, link: LinkFit) -> Window {
    let mut window = Window::new(kind, account).unwrap();
    window.widen(link);
    window
}

/// The window, in KiB, after each of six rounds in which the caller takes all that may come.
fn rounds(window: &mut Window, link: LinkFit) -> [u32; 6] {
    [(); 6].map(|()| {
        let all = window.open() as usize;
        assert!(window.receive(all).is_ok());
        window.release(all);
        window.replenish(|| link).unwrap() >> 10
    })
}

#[test]
fn a_window_grows_while_there_is_room_and_shrinks_while_there_is_not() {
    for (kind, growing) in [
        (WindowKind::Reply, [128, 512, 1024, 1024, 1024, 1024]),
        (WindowKind::Watch, [64, 128, 256, 512, 1024, 1024]),
    ] {
        let (_budget, account) = budget(64);
        let _busy = fill(&account, Need::Likely);
        let mut window = opened(kind, &account, NEAR);
        assert_eq!(rounds(&mut window, NEAR), growing);
        let _full = fill(&account, Need::NewWork);
        assert_eq!(rounds(&mut window, NEAR), [512, 256, 128, 64, 32, 32]);
    }
}

#[test]
fn a_reply_is_charged_in_advance_and_a_watch_only_for_what_it_holds() {
    let (budget, account) = budget(64);
    let mut watch = opened(WindowKind::Watch, &account, NEAR);
    assert_eq!(budget.shared.used(), 0);
    let mut reply = opened(WindowKind::Reply, &account, NEAR);
    assert_eq!((reply.open(), budget.shared.used()), (USUAL, 1 << 20));

    let _full = fill(&account, Need::OpenRequest);
    assert!(Window::new(WindowKind::Reply, &account).is_err());
    assert!(reply.receive(USUAL as usize).is_ok());
    assert!(matches!(watch.receive(8192), Err(Overflow::Budget)));
}

#[test]
fn far_replies_start_as_wide_as_the_budget_can_spare_and_leave_room_to_grow() {
    assert_eq!(opened(WindowKind::Reply, &budget(4096).1, FAR).open(), LARGEST);
    let (_budget, account) = budget(512);
    let mut replies = Vec::from_iter((0..1000).map(|_| opened(WindowKind::Reply, &account, FAR)));
    assert_eq!([0, 7, 100, 999].map(|at| replies[at].open()), [2 * WIDE, WIDE, MODEST, SMALLEST]);
    replies.truncate(100);
    assert_eq!(rounds(&mut replies[99], FAR)[..4], [1 << 10, 4 << 10, 16 << 10, 32 << 10]);
}

#[test]
fn a_window_does_not_grow_for_a_caller_that_is_behind() {
    let (_budget, account) = budget(512);
    let mut window = opened(WindowKind::Reply, &account, WIDE_LINK);
    for _ in 0..4 {
        assert!(window.receive(window.open() as usize).is_ok());
        window.release(WIDE as usize / 2);
        assert_eq!(window.replenish(|| FAR), Some(WIDE / 2));
    }
}

#[test]
fn a_far_watch_is_reserved_only_while_it_is_busy() {
    for (kind, first) in [(WindowKind::Watch, USUAL), (WindowKind::ListingWatch, WIDE)] {
        let (budget, account) = budget(512);
        let mut window = opened(kind, &account, FAR);
        assert!(window.settle());
        assert_eq!(budget.shared.used(), first as usize);
        assert!(!window.settle());
        assert_eq!(budget.shared.used(), 0);
        assert_eq!(rounds(&mut window, FAR)[5], LARGEST >> 10);
        assert_eq!(budget.shared.used(), LARGEST as usize);
    }
}

#[test]
fn a_followed_log_can_always_receive_its_whole_window() {
    let (_budget, account) = budget(512);
    let mut log = opened(WindowKind::Workload, &account, FAR);
    assert!(!log.settle() && log.open() > USUAL);
    let _full = fill(&account, Need::OpenRequest);
    assert!(log.receive(log.open() as usize).is_ok());
}
