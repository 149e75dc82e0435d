//! The proxy that the environment names, read as Go's `net/http` reads it.

use std::env;
use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;

use super::endpoint::HostPort;

pub struct Environment {
    https: Option<Variable>,
    http: Option<Variable>,
    no_proxy: String,
}

pub struct Variable {
    pub name: &'static str,
    pub url: String,
}

impl Environment {
    pub fn of_this_process() -> &'static Self {
        static OWN: LazyLock<Environment> =
            LazyLock::new(|| Environment::new(|name| env::var(name).ok()));
        &OWN
    }

    fn new(get: impl Fn(&str) -> Option<String>) -> Self {
        let first_set = |names: [&'static str; 2]| {
            names
                .into_iter()
                .find_map(|name| Some((name, get(name).filter(|value| !value.is_empty())?)))
        };
        let variable = |(name, url): (_, String)| match url.contains("://") {
            true => Variable { name, url },
            false => Variable { name, url: format!("http://{url}") },
        };
        Self {
            https: first_set(["HTTPS_PROXY", "https_proxy"]).map(variable),
            http: first_set(["HTTP_PROXY", "http_proxy"]).map(variable),
            no_proxy: first_set(["NO_PROXY", "no_proxy"]).unwrap_or_default().1.to_lowercase(),
        }
    }

    pub fn proxy_for(&self, server: &HostPort, has_tls: bool) -> Option<&Variable> {
        let variable = if has_tls { self.https.as_ref()? } else { self.http.as_ref()? };
        let address = server.host.parse().ok().map(|address: IpAddr| address.to_canonical());
        let is_local = server.host == "localhost" || address.is_some_and(|ip| ip.is_loopback());
        let is_exempt =
            self.no_proxy.split(',').any(|entry| exempts(entry.trim(), server, address));
        (!is_local && !is_exempt).then_some(variable)
    }
}

/// Whether one entry of `NO_PROXY` covers the server, whose host may be an address.
fn exempts(entry: &str, server: &HostPort, address: Option<IpAddr>) -> bool {
    if entry == "*" {
        return true;
    }
    if let Ok(range) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| range.contains(&address));
    }
    let (host, port) = match entry.rsplit_once(':') {
        Some((host, port)) if entry.parse::<IpAddr>().is_err() => {
            (host.trim_matches(['[', ']']), port)
        }
        _ => (entry, ""),
    };
    if host.is_empty() || !(port.is_empty() || port == server.port.to_string()) {
        return false;
    }
    if let Some(address) = address {
        return host.parse().is_ok_and(|listed: IpAddr| listed.to_canonical() == address);
    }
    // A name covers itself and all below it. With a leading dot or `*.`, it covers only those below.
    match host.strip_prefix("*.").or(host.strip_prefix('.')) {
        Some(parent) => server.host.ends_with(&format!(".{parent}")),
        None => server.host == host || server.host.ends_with(&format!(".{host}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(variables: &[(&str, &str)], host: &str, has_tls: bool) -> Option<String> {
        let get = |name: &str| {
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| (*value).into())
        };
        let server = HostPort { host: host.into(), port: 6443 };
        Environment::new(get).proxy_for(&server, has_tls).map(|variable| variable.url.clone())
    }

    #[test]
    fn each_scheme_has_its_variables_and_upper_case_comes_first() {
        let all = [
            ("HTTPS_PROXY", "upper:3128"),
            ("https_proxy", "lower"),
            ("HTTP_PROXY", ""),
            ("http_proxy", "socks5://plain"),
        ];
        assert_eq!(proxy(&all, "a.test", true).unwrap(), "http://upper:3128");
        assert_eq!(proxy(&all, "a.test", false).unwrap(), "socks5://plain");
        assert_eq!(proxy(&all[2..], "a.test", true), None);
    }

    #[test]
    fn no_proxy_takes_each_form_that_go_takes() {
        for (list, host, is_direct) in [
            ("", "localhost", true),
            ("", "127.0.0.2", true),
            ("", "::1", true),
            ("", "0.0.0.0", false),
            (",", "a.test", false),
            ("b.test, *", "a.test", true),
            ("A.Test", "a.test", true),
            ("a.test", "x.a.test", true),
            ("a.test", "xa.test", false),
            (".a.test", "a.test", false),
            ("*.a.test", "x.y.a.test", true),
            ("a.test:6443", "a.test", true),
            ("a.test:443", "a.test", false),
            ("192.0.2.1/24", "192.0.2.7", true),
            ("192.0.2.0/24", "198.51.100.1", false),
            ("192.0.2.7:6443", "192.0.2.7", true),
            ("2.7", "192.0.2.7", false),
            ("2001:db8::1", "2001:db8:0::1", true),
            ("[2001:db8::1]:6443", "2001:db8::1", true),
            ("2001:db8::/32", "2001:db8::1", true),
        ] {
            let found = proxy(&[("HTTPS_PROXY", "proxy"), ("no_proxy", list)], host, true);
            assert_eq!(found.is_none(), is_direct, "{list} for {host}");
        }
    }
}
