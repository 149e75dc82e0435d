use super::*;

const MIB: usize = 1 << 20;
const REQUEST: usize = 48 << 10;

fn budget() -> Budget {
    Budget::new(Capacity { memory: 512 * MIB, descriptors: 1024 }, &Limits::default())
}

fn pair(budget: &Budget, caller: u8, cluster: usize) -> Arc<Account> {
    let id = ClusterId::parse(&format!("capi/a/c{cluster}")).unwrap();
    budget.caller_on_cluster(&[caller; 32], &id)
}

/// Takes all that the account can get.
fn fill(account: &Arc<Account>, need: Need) -> Vec<Charge> {
    std::iter::from_fn(|| account.charge(REQUEST, need).ok()).collect()
}

#[test]
fn the_parts_add_up_to_the_budget() {
    for memory in [16 * MIB, 512 * MIB, 64 << 30] {
        let budget = Budget::new(Capacity { memory, descriptors: 1 << 20 }, &Limits::default());
        let AnonymousRoom { lobby, places } = budget.for_callers;
        let anonymous =
            budget.anonymous.limit + lobby * costs::IN_LOBBY + places * ANONYMOUS_ALLOWANCE;
        let caches = budget.token_cache_bytes + budget.decision_cache_bytes;
        let total = anonymous + caches + budget.admin_reply_bytes + budget.shared.limit;
        assert!(
            (memory - ANONYMOUS_ALLOWANCE - costs::IN_LOBBY..=memory).contains(&total),
            "{total} of {memory}"
        );
    }
}

#[test]
fn one_caller_on_one_cluster_has_room_for_its_whole_default_quota() {
    let budget = budget();
    let account = pair(&budget, 1, 1);
    assert!(fill(&account, Need::NewWork).len() > 2000);
}

#[test]
fn the_clusters_of_one_namespace_leave_room_for_the_connections_of_another() {
    let budget = budget();
    let itself = |id: &str| budget.cluster_itself(&ClusterId::parse(id).unwrap());
    let hoard = |n| fill(&itself(&format!("capi/hostile/c{n}")), Need::OpenConnection);
    let _held = Vec::from_iter((0..1000).map(hoard));
    assert!(itself("capi/other/c").charge(256 << 10, Need::NewWork).is_ok());
}

#[test]
fn a_party_that_nears_its_limit_loses_speed_first_and_its_connections_last() {
    let budget = budget();
    let account = pair(&budget, 1, 1);
    let mut held = Vec::new();
    use Need::*;
    for need in [Speculative, Optional, NewWork, OpenRequest, OpenConnection] {
        let more = fill(&account, need);
        assert!(more.len() > 100, "{need:?}");
        held.push(more);
    }
    drop(held);
    assert_eq!(budget.shared.used(), 0);
}

#[test]
fn a_stuck_cluster_leaves_its_caller_room_for_others() {
    let budget = budget();
    let _stuck = fill(&pair(&budget, 1, 1), Need::OpenRequest);
    assert!(fill(&pair(&budget, 1, 2), Need::NewWork).len() > 500);
}

#[test]
fn one_caller_cannot_take_the_pool_through_many_clusters() {
    let budget = budget();
    let _held = Vec::from_iter((0..1000).map(|n| fill(&pair(&budget, 1, n), Need::OpenConnection)));
    assert!(budget.shared.used() < budget.shared.limit / 5 * 3);
    assert!(fill(&pair(&budget, 2, 0), Need::NewWork).len() > 100);
}

#[test]
fn many_callers_cannot_take_the_pool_through_one_cluster_or_keep_a_small_one_from_it() {
    let budget = budget();
    let _held = Vec::from_iter((0..20).map(|n| fill(&pair(&budget, n, 1), Need::NewWork)));
    assert!(budget.shared.used() < budget.shared.limit / 4 * 3);
    assert!(fill(&pair(&budget, 99, 1), Need::NewWork).len() > 10);
    assert!(fill(&pair(&budget, 99, 2), Need::NewWork).len() > 100);
}

#[test]
fn however_many_parties_there_are_the_pool_is_never_overdrawn() {
    let budget = budget();
    let all = (0..=255).map(|n| fill(&pair(&budget, n, n.into()), Need::OpenConnection));
    let _held = Vec::from_iter(all);
    assert!(budget.shared.used() <= budget.shared.limit);
}

#[test]
fn an_anonymous_connection_keeps_its_allowance_whatever_the_others_hold() {
    let budget = budget();
    let all = (0..500).map(|_| fill(&budget.anonymous_connection(), Need::OpenConnection));
    let held = Vec::from_iter(all);
    assert!(budget.anonymous.used() <= budget.anonymous.limit);
    assert!(budget.anonymous_connection().charge(ANONYMOUS_ALLOWANCE, Need::NewWork).is_ok());
    assert_eq!(budget.shared.used(), 0);
    drop(held);
    assert_eq!(budget.anonymous.used(), 0);
}

/// Opens all the sockets that a cluster can get.
fn sockets(budget: &Budget, id: &str, opener: Opener) -> Vec<Descriptor> {
    let account = budget.cluster_itself(&ClusterId::parse(id).unwrap());
    std::iter::from_fn(|| account.open_cluster_socket(opener).ok()).collect()
}

#[test]
fn sockets_are_shared_like_memory_and_leave_room_for_the_admin_listener() {
    let budget = budget();
    let greedy = sockets(&budget, "capi/a/c", Opener::Requests);
    assert!((300..500).contains(&greedy.len()), "{}", greedy.len());
    let others = (1..1000).map(|n| sockets(&budget, &format!("capi/n{n}/c"), Opener::Requests));
    let others = Vec::from_iter(others);
    assert!(!others[15].is_empty());
    let open = budget.sockets.used() + budget.for_callers.lobby + budget.for_callers.places;
    assert!(open + budget.max_admin_connections + OWN_DESCRIPTORS < 1024);
}

#[test]
fn a_namespaces_probes_leave_sockets_for_its_requests_and_those_for_another_namespace() {
    let budget = budget();
    let mut held = Vec::new();
    for (namespace, opener) in
        [("a", Opener::Probe), ("a", Opener::Requests), ("b", Opener::Requests)]
    {
        let all =
            (0..1000).flat_map(|n| sockets(&budget, &format!("capi/{namespace}/c{n}"), opener));
        held.push(Vec::from_iter(all));
    }
    assert!(held.iter().all(|sockets| sockets.len() > 20));
    assert!(budget.caller(&[1; 32]).open_caller_socket(&budget.connections).is_ok());
}

#[test]
fn an_account_is_forgotten_only_when_nothing_holds_it() {
    let budget = budget();
    let charge = pair(&budget, 1, 1).charge(1, Need::NewWork).unwrap();
    budget.prune();
    assert_eq!((budget.callers.len(), budget.clusters.len()), (1, 1));
    drop(charge);
    budget.prune();
    assert_eq!((budget.callers.len(), budget.clusters.len()), (0, 0));
}
