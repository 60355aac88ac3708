//! Says whether URLs, hosts or addresses may be called, and why not.
//!
//! ```text
//! cargo run --example check-host -- --offline 169.254.169.254 https://0x7f.1/
//! ```

use std::io::{self, BufWriter, IsTerminal, Write};
use std::pin::pin;
use std::process::ExitCode;

use clap::Parser;
use egress_guard::http::{HeaderName, HeaderValue};
use egress_guard::{Client, ClientBuilder, ErrorKind, Lookup, Redirects, Resolve};
use futures_util::{FutureExt, StreamExt, stream};
use indicatif::{ProgressBar, ProgressDrawTarget};

use self::check::CheckResult;
use self::options::Options;

mod check;
#[path = "../common/mod.rs"]
mod common;
mod input;
mod options;
mod output;

const CONCURRENCY: usize = 64;
/// A shorter list gets no progress bar.
const MIN_TARGETS_FOR_PROGRESS: u64 = 20;
const EXIT_USAGE: u8 = 2;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let mut options = Options::parse();
    options.fetch |= options.http2;
    let mut status = 0;
    let mut out = BufWriter::new(anstream::stdout());
    let printed = if options.list_ranges {
        output::print_ranges(&mut out, options.common.json)
    } else {
        match build_client(&options) {
            Ok(_) if options.targets.is_empty() => output::print_valid_policy(&mut out, &options),
            Ok(client) => check_all(&client, &options, &mut out, &mut status).await,
            Err(problem) => {
                eprintln!("check-host: {problem}");
                return EXIT_USAGE.into();
            }
        }
    };
    match printed.and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            eprintln!("check-host: {error}");
            3.into()
        }
        _ => status.into(),
    }
}

fn build_client(options: &Options) -> Result<Client, String> {
    let mut builder = options.common.client()?.timeout(options.timeout);
    if options.offline || options.targets.is_empty() {
        builder = builder.resolver(OfflineResolver);
    }
    if options.http2 {
        builder = offer_http2(builder)?;
    }
    if let Some(limit) = options.follow {
        builder = builder.redirects(Redirects::follow(limit));
    }
    if let Some(max) = options.max_body {
        builder = builder.max_response_bytes(max);
    }
    for header in &options.header {
        // Parsed here rather than by clap, whose message would quote a secret.
        let (name, value) = parse_header(header).ok_or("-H takes a header as 'name: value'")?;
        builder = builder.default_header(name, value);
    }
    let client = builder.build().map_err(|error| error.to_string())?;
    Ok(match &options.tenant {
        Some(name) => client.tenant(name),
        None => client,
    })
}

#[cfg(feature = "http2")]
fn offer_http2(builder: ClientBuilder) -> Result<ClientBuilder, &'static str> {
    Ok(builder.offer_http2())
}

#[cfg(not(feature = "http2"))]
fn offer_http2(_: ClientBuilder) -> Result<ClientBuilder, &'static str> {
    Err("this build has no HTTP/2: to use --http2, install it again with `--features http2`")
}

async fn check_all(
    client: &Client,
    options: &Options,
    out: &mut impl Write,
    status: &mut u8,
) -> io::Result<()> {
    let progress = ProgressBar::hidden();
    let mut lines = input::read_targets(options.targets.clone(), progress.clone());
    let checks = stream::poll_fn(|cx| lines.poll_recv(cx))
        .map(|line| async {
            Ok::<_, io::Error>(CheckResult::check_target(line?, client, options).await)
        })
        .buffered(CONCURRENCY);
    let mut checks = pin!(checks.fuse());
    let is_interactive =
        options.targets.iter().any(|target| target == "-") && io::stdin().is_terminal();
    let mut may_show_progress = io::stderr().is_terminal() && !is_interactive;
    let shares_terminal = may_show_progress && io::stdout().is_terminal();

    loop {
        let next = match checks.next().now_or_never() {
            Some(next) => next,
            None => {
                out.flush()?;
                checks.next().await
            }
        };
        let Some(check) = next.transpose()? else {
            progress.finish_and_clear();
            return Ok(());
        };

        *status = update_exit_status(*status, check.error_kind());
        if may_show_progress && progress.length() >= Some(MIN_TARGETS_FOR_PROGRESS) {
            progress.set_draw_target(ProgressDrawTarget::stderr());
            may_show_progress = false;
        }
        progress.inc(1);
        match shares_terminal {
            true => {
                progress.suspend(|| output::print_result(out, &check, options).and(out.flush()))?
            }
            false => output::print_result(out, &check, options)?,
        }
    }
}

fn update_exit_status(status: u8, failure: Option<ErrorKind>) -> u8 {
    match (status, failure) {
        (_, Some(ErrorKind::InvalidUrl | ErrorKind::InvalidRequest)) => EXIT_USAGE,
        (0 | 3, Some(ErrorKind::Blocked)) => 1,
        (0, Some(_)) => 3,
        _ => status,
    }
}

fn parse_header(text: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':')?;
    Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
}

struct OfflineResolver;

impl Resolve for OfflineResolver {
    async fn resolve(&self, _: &str) -> io::Result<Lookup> {
        Err(io::Error::other("--offline disables DNS lookups"))
    }
}
