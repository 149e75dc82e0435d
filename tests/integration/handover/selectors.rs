//! The command reads selectors as the API server does.

use std::collections::BTreeSet;

use super::*;

const KEYS: [&str; 3] = ["env", "tier", "example.com/zone"];
const VALUES: [&str; 3] = ["", "a", "b"];

/// A selector as an object holds it, and the same in a query's notation.
fn any_selector(random: &mut fastrand::Rng) -> (Value, String) {
    let (mut selector, mut query) = (json!({"matchExpressions": []}), Vec::new());
    for key in KEYS {
        if random.u8(..4) == 0 {
            let value = random.choice(VALUES).unwrap();
            selector["matchLabels"][key] = value.into();
            query.push(format!("{key}={value}"));
        }
    }
    for _ in 0..random.usize(usize::from(query.is_empty())..3) {
        let (key, count) = (random.choice(KEYS).unwrap(), random.usize(1..3));
        let values = random.choose_multiple(VALUES, count);
        let (operator, values, text) = match random.u8(..4) {
            0 => ("In", &values[..], format!("{key} in ({})", values.join(","))),
            1 => ("NotIn", &values[..], format!("{key} notin ({})", values.join(","))),
            2 => ("Exists", &[][..], key.into()),
            _ => ("DoesNotExist", &[][..], format!("!{key}")),
        };
        selector["matchExpressions"]
            .as_array_mut()
            .unwrap()
            .push(json!({"key": key, "operator": operator, "values": values}));
        query.push(text);
    }
    (selector, query.join(","))
}

#[tokio::test]
async fn it_finds_exactly_the_profiles_whose_selectors_the_api_server_says_match() {
    let setting = Setting::new(&[(CONFIG, "ClusterProfile", "Cluster")]).await;
    let (management, mut random) = (&setting.management, fastrand::Rng::with_seed(1));
    let mut expected = vec![BTreeSet::new(); 16];
    for number in 0..expected.len() {
        let labels = Value::from_iter(
            KEYS.into_iter().filter_map(|key| Some((key, *VALUES.get(random.usize(..4))?))),
        );
        management.apply(&labelled(capi_cluster("team", &number.to_string()), &labels)).await;
    }
    for number in 0..200 {
        let (selector, query) = any_selector(&mut random);
        let withdrawing =
            with_spec(CONFIG, "ClusterProfile", "", &json!({"clusterSelector": selector}));
        management
            .apply(&merged(withdrawing, &json!({"metadata": {"name": number.to_string()}})))
            .await;
        let query = String::from_iter(form_urlencoded::byte_serialize(query.as_bytes()));
        let list = management
            .admin()
            .get(&format!("/apis/cluster.x-k8s.io/v1beta2/clusters?labelSelector={query}"))
            .await;
        for cluster in list.ok().json()["items"].as_array().unwrap() {
            expected[cluster["metadata"]["name"].as_str().unwrap().parse::<usize>().unwrap()]
                .insert(number);
        }
    }
    for (number, expected) in expected.iter().enumerate() {
        let output = setting.run(&format!("sveltos capi/team/{number}")).await;
        let names = output.stdout.lines().filter_map(|line| {
            line.strip_prefix("ClusterProfile ")?.split_once(" would uninstall")
        });
        assert_eq!(&BTreeSet::from_iter(names.map(|(name, _)| name.parse().unwrap())), expected);
        assert!((20..180).contains(&expected.len()));
    }
}
