//! The command line.

mod agent;
mod arguments;
mod can_i;
mod check;
mod clusters;
mod connection;
mod contexts;
mod describe;
mod enrol;
mod filter;
mod get;
mod handover;
mod kubeconfig;
mod local;
mod locks;
mod output;
mod publish;
mod register;
mod serve;
mod token;
mod top;
mod writer;

use std::error::Error;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::config;
use crate::net::tls;
use output::{complain, print};

const EXAMPLES: &str = "\
To try it on the clusters of your own kubeconfig, with no set-up:
  fleetgate serve --local";

/// An authenticating reverse proxy for fleets of Kubernetes clusters.
#[derive(Parser)]
#[command(name = "fleetgate", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy. SIGTERM drains it.
    #[command(after_help = serve::EXAMPLES)]
    Serve(serve::Serve),
    /// Say, offline, what fleetgate would make of a configuration, kubeconfigs or manifests.
    #[command(after_help = check::EXAMPLES)]
    Check(check::CheckCommand),
    /// Show the clusters of a running proxy, and what is wrong with them.
    #[command(after_help = clusters::EXAMPLES)]
    Clusters(clusters::ClustersCommand),
    /// Show objects from every cluster that you may use, in one table.
    #[command(after_help = get::EXAMPLES)]
    Get(get::Get),
    /// Check whether a grant covers a request, and print the rule that is missing.
    #[command(name = "can-i", after_help = can_i::EXAMPLES)]
    CanI(can_i::CanI),
    /// Show the busiest callers of the fleet, or of one cluster.
    #[command(after_help = top::EXAMPLES)]
    Top(top::Top),
    /// Stop requests to some or all clusters, whatever the grants say.
    #[command(after_help = locks::LOCK_EXAMPLES)]
    Lock(locks::LockCommand),
    /// Lift locks.
    Unlock(locks::Unlock),
    /// Show the locks, and what counts against each deletion budget.
    Locks(locks::ListLocks),
    /// Let one caller delete beyond a deletion budget for a time.
    #[command(after_help = locks::APPROVE_EXAMPLES)]
    Approve(locks::Approve),
    /// Print a client's configuration that points at the proxy, and that no rotation changes.
    #[command(after_help = kubeconfig::EXAMPLES)]
    Kubeconfig(kubeconfig::KubeconfigCommand),
    /// Keep such a configuration for every selected cluster, in the form that a controller reads.
    #[command(after_help = publish::EXAMPLES)]
    Publish(publish::Publish),
    /// Move clusters that Sveltos or Argo CD already manages on to the proxy, or back.
    #[command(after_help = handover::EXAMPLES)]
    Handover(handover::Handover),
    /// Print a token file as an ExecCredential.
    #[command(after_help = token::EXAMPLES)]
    Token(token::Token),
    /// Enrol a cluster that no fleet manager owns. It is safe to run again.
    #[command(after_help = register::EXAMPLES)]
    Register(register::Register),
    /// Remove a cluster that `register` enrolled.
    Unregister(register::Unregister),
    /// Connect a cluster that accepts no connection from the proxy, by dialling out of it.
    #[command(after_help = agent::EXAMPLES)]
    Agent(agent::AgentCommand),
    /// Print the JSON Schema of the configuration files.
    Schema,
    /// Print this program's version.
    Version,
    /// Print a script that completes commands and flags in a shell.
    #[command(
        alias = "completions",
        after_help = "Example:\n  source <(fleetgate completion bash)"
    )]
    Completion { shell: Shell },
}

type Fallible<T> = Result<T, Box<dyn Error>>;
type CommandResult = Fallible<ExitCode>;

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    // kube builds its TLS client from the process's default.
    let _ = rustls::crypto::CryptoProvider::clone(&tls::provider()).install_default();
    let arguments = arguments::with_command_first(&Cli::command(), std::env::args_os().collect());
    let outcome = match Cli::parse_from(arguments).command {
        Command::Serve(serve) => serve.run(),
        Command::Check(check) => block_on(check.run()),
        Command::Clusters(clusters) => block_on(clusters.run()),
        Command::Get(get) => block_on(get.run()),
        Command::CanI(can_i) => block_on(can_i.run()),
        Command::Top(top) => block_on(top.run()),
        Command::Lock(lock) => block_on(lock.run()),
        Command::Unlock(unlock) => block_on(unlock.run()),
        Command::Locks(locks) => block_on(locks.run()),
        Command::Approve(approve) => block_on(approve.run()),
        Command::Kubeconfig(kubeconfig) => block_on(kubeconfig.run()),
        Command::Publish(publish) => block_on(publish.run()),
        Command::Handover(handover) => block_on(handover.run()),
        Command::Token(token) => token.run(),
        Command::Register(register) => block_on(register.run()),
        Command::Unregister(unregister) => block_on(unregister.run()),
        Command::Agent(agent) => block_on(agent.run()),
        Command::Schema => succeed_with(&config::schema()),
        Command::Version => succeed_with(Cli::command().render_version().trim_end()),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fleetgate", &mut script);
            succeed_with(&String::from_utf8_lossy(&script))
        }
    };
    outcome.unwrap_or_else(|error| {
        complain("error", &error.to_string());
        ExitCode::FAILURE
    })
}

fn block_on(command: impl Future<Output = CommandResult>) -> CommandResult {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

fn succeed_with(text: &str) -> CommandResult {
    print(text)?;
    Ok(ExitCode::SUCCESS)
}
