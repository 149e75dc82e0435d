//! Runs the suite in `tests/go/direct`, which is in Go because its clients and its newest server are.

use std::process::Command;

pub fn run(only: &str) {
    let repository = lab::repository();
    let status = Command::new(repository.join("target/tools/bin/go"))
        .current_dir(repository.join("tests/go"))
        .envs([("GOTOOLCHAIN", "auto"), ("CGO_ENABLED", "0")])
        .env("FLEETGATE_BINARY", crate::rig::binary())
        .args(["test", "-vet=off", "-run=^$", "-benchtime=1x", "-timeout=1h"])
        .args([&format!("-bench=Direct/{only}"), "./direct"])
        .status();
    assert!(status.unwrap().success());
}
