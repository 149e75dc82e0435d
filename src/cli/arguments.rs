//! Flags before the command, which kubectl allows: `fleetgate -n web get pods`.

use std::ffi::OsString;

use clap::Command;

/// Moves the command's name to the front. Other arguments are returned as they are, for clap to judge.
pub fn with_command_first(root: &Command, mut arguments: Vec<OsString>) -> Vec<OsString> {
    let mut command = root;
    let mut front = 1;
    let mut at = 1;
    while let Some(word) = arguments.get(at).and_then(|word| word.to_str()) {
        if let Some(named) = command.find_subcommand(word) {
            command = named;
            arguments[front..=at].rotate_right(1);
            front += 1;
            at += 1;
        } else if word.starts_with('-') && !matches!(word, "--" | "-V" | "--version") {
            at += 1 + usize::from(takes_value(command, word));
        } else {
            // With no command anywhere, this word is a mistyped one, which clap names if it is first.
            if front == 1
                && !arguments[at..].iter().any(|word| root.find_subcommand(word).is_some())
            {
                arguments[front..=at].rotate_right(1);
            }
            break;
        }
    }
    arguments
}

/// Whether `flag` is followed by a value, in `command` or in any command below it.
fn takes_value(command: &Command, flag: &str) -> bool {
    let mut with_values = command.get_arguments().filter(|known| known.get_action().takes_values());
    with_values.any(|known| {
        known.get_long().is_some_and(|long| flag == format!("--{long}"))
            || known.get_short().is_some_and(|short| flag == format!("-{short}"))
    }) || command.get_subcommands().any(|below| takes_value(below, flag))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn the_command_is_found_behind_flags_and_their_values() {
        for (typed, meant) in [
            ("-n web get pods", "get -n web pods"),
            ("-n get -A get pods", "get -n get -A pods"),
            ("-nweb --context=agent clusters top", "clusters -nweb --context=agent top"),
            (
                "--kubeconfig kubeconfig agent enrol a/b/c",
                "agent enrol --kubeconfig kubeconfig a/b/c",
            ),
            ("agent --cluster enrol", "agent --cluster enrol"),
            ("get -n web get", "get -n web get"),
            ("-n web nonsense get", "-n web nonsense get"),
            ("-n web gte pods", "gte -n web pods"),
            ("--version get", "--version get"),
            ("-n", "-n"),
        ] {
            let words =
                |line| Vec::from_iter(format!("fleetgate {line}").split(' ').map(OsString::from));
            assert_eq!(with_command_first(&Cli::command(), words(typed)), words(meant));
        }
    }
}
