//! The command line.

mod bundle;
mod check;
mod columns;
mod connections;
mod drain;
mod explain;
mod files;
mod probe;
mod routes;
mod tables;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::admin::client::Client;
use crate::config::{DEFAULT_ADMIN, Options};
use crate::telemetry::logging::write_to_stderr;
use crate::telemetry::text::{escaped, shortened};
use crate::{controller, guard, server};
pub(crate) use bundle::SecureConnectBundle;

/// The exit status for a bad command line, as clap has it.
const USAGE_ERROR: u8 = 2;

/// An SNI-routing TLS passthrough proxy for CQL
#[derive(Parser)]
#[command(
    name = "messina",
    version,
    after_help = "Examples:
  messina run --route cql.shop.example.com=192.0.2.11:9142
  messina help run"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    #[command(after_help = "Examples:
  messina run --route cql.shop.example.com=192.0.2.11:9142,192.0.2.12:9142
  messina run --config messina.yaml --handover @messina
  messina run --kubernetes --ingress-class haproxy")]
    Run(Box<Options>),

    /// Say whether `run` would accept a configuration, and warn of likely mistakes in it
    #[command(after_help = "Examples:
  messina check --config messina.yaml")]
    Check(Box<Options>),

    /// Show a running proxy's routes, backends and refused objects, or explain one name
    #[command(after_help = "Examples:
  messina routes
  messina routes cql.shop.example.com --client 198.51.100.7
  messina routes --tenant shop --json")]
    Routes(routes::Routes),

    /// List a running proxy's connections, with their idle and round-trip times
    #[command(after_help = "Examples:
  messina connections
  messina connections --name cql.shop.example.com --client 198.51.100.0/24
  messina connections --tenant shop --backend 192.0.2.11:9142 --json")]
    Connections(connections::Connections),

    /// Close a running proxy's connections at a pace that drivers ride through
    #[command(after_help = "Examples:
  messina drain --dry-run
  messina drain --tenant shop --window 2m
  messina drain --cancel")]
    Drain(drain::Drain),

    /// Write a secure connect bundle, with which a stock driver reaches every node
    #[command(after_help = "Examples:
  messina bundle --host cql.shop.example.com --port 9144 --ca ca.crt --output shop.zip
  messina bundle --host cql.shop.example.com --port 9144 --ca ca.crt --cert tls.crt --key tls.key --output shop.zip
  messina bundle --from scylla-bundle.yaml --port 9144 --output shop.zip")]
    Bundle(bundle::Bundle),

    /// Connect as a driver would, and say which step fails and why
    #[command(after_help = "Examples:
  messina probe --bundle shop.zip
  messina probe --bundle scylla-bundle.yaml --via 192.0.2.1:9142 --username app --password-file password
  messina probe cql.shop.example.com --via 192.0.2.1:9142
  messina probe cql.shop.example.com --via lb.example.com:443 --ca ca.crt --cert tls.crt --key tls.key")]
    Probe(probe::Probe),

    /// Exit 0 if a running proxy is alive, or with --ready if it is ready
    #[command(after_help = "Examples:
  messina health
  messina health --ready --admin /run/messina/admin.sock")]
    Health {
        #[command(flatten)]
        target: Target,
        /// Ask /readyz rather than /healthz
        #[arg(long)]
        ready: bool,
        /// With --ready, pass while the proxy drains only because its Node is going
        #[arg(long, env = "MESSINA_IGNORE_NODE_DRAIN")]
        ignore_node_drain: bool,
    },

    /// Keep a guard pod on each proxy's Node, and write status; it carries no traffic
    #[command(
        after_help = "It takes the settings of `run`, so as to judge routes and drains as the proxies do.

Examples:
  messina controller --guard-template /etc/messina-guard/pod.json
  messina controller --kubernetes --publish-service messina/messina"
    )]
    Controller(Box<controller::Flags>),

    /// Run as a guard pod: once evicted, exit when the Node's proxy has drained
    #[command(after_help = "Examples:
  messina guard --node-name node1 --replica-service messina/messina")]
    Guard(guard::Guard),

    /// Print a completion script for a shell
    #[command(after_help = "Examples:
  source <(messina completions bash)
  messina completions fish > ~/.config/fish/completions/messina.fish")]
    Completions { shell: clap_complete::Shell },

    /// Write the man pages into a directory
    #[command(
        hide = true,
        after_help = "Examples:
  messina man /usr/local/share/man/man1"
    )]
    Man { directory: PathBuf },
}

#[derive(Args)]
struct Target {
    /// The proxy's admin address, or the path of its admin socket
    #[arg(long, env = "MESSINA_ADMIN", value_name = "ADDR", default_value_t = Client::Tcp(DEFAULT_ADMIN.to_string()))]
    admin: Client,
}

pub fn main() -> ExitCode {
    // `run` replaces this hook once it has a log.
    std::panic::set_hook(Box::new(|panic| print_error(panic.to_string())));
    #[cfg(target_env = "gnu")]
    crate::net::resolver::static_glibc::use_built_in_sources();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() => {
            print_to_stderr(&error.to_string());
            return ExitCode::from(USAGE_ERROR);
        }
        Err(help_or_version) => help_or_version.exit(),
    };
    match execute(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        // As in `messina routes | head`.
        Err(error) if error.is::<OutputClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            print_error(format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<()> {
    match command {
        Command::Run(flags) => server::run(*flags),
        Command::Check(flags) => check::run(&flags),
        Command::Routes(routes) => block_on(routes.run()),
        Command::Connections(connections) => block_on(connections.run()),
        Command::Drain(drain) => block_on(drain.run()),
        Command::Bundle(bundle) => bundle.run(),
        Command::Probe(probe) => block_on(probe.run()),
        Command::Health { target, ready, ignore_node_drain } => block_on(async {
            let path = if ready { "/readyz" } else { "/healthz" };
            let ignore = ("ignore", ignore_node_drain.then(|| "node-drain".into()));
            say(target.admin.call("GET", path, &[ignore]).await?)
        }),
        Command::Controller(flags) => block_on(controller::run(*flags)),
        Command::Guard(guard) => block_on(guard.run()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "messina", &mut script);
            say(String::from_utf8(script)?)
        }
        Command::Man { directory } => clap_mangen::generate_to(Cli::command(), &directory)
            .with_context(|| format!("can't write man pages in {}", directory.display())),
    }
}

fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    runtime.shutdown_background();
    result
}

#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
struct OutputClosed;

/// Prints a line. Unlike `println!`, it does not panic when standard output is closed.
fn say(text: impl AsRef<str>) -> Result<()> {
    match writeln!(io::stdout(), "{}", text.as_ref().trim_end()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(OutputClosed.into()),
        written => Ok(written?),
    }
}

fn print_error(message: String) {
    print_to_stderr(&format!("messina: {message}"));
}

/// An error may quote what the user gave, which can be long or hold anything.
fn print_to_stderr(text: &str) {
    let lines = text.lines().map(|line| shortened(escaped(line).into_owned()) + "\n");
    let text: String = lines.collect();
    write_to_stderr(move || drop(io::stderr().write_all(text.as_bytes())));
}

/// As in "1 route" and "2 routes".
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_and_they_parse() {
        for command in Cli::command().get_subcommands() {
            let help = command.get_after_help().expect("examples").to_string();
            let examples: Vec<_> =
                help.lines().filter(|line| line.starts_with("  messina")).collect();
            assert!(!examples.is_empty(), "{}", command.get_name());
            for example in examples {
                let words = example.split_whitespace().take_while(|word| *word != ">");
                assert!(Cli::try_parse_from(words).is_ok(), "{example}");
            }
        }
    }
}
