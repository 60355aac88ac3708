//! Targets, from the command line and standard input.

use std::io::{self, BufReader, Read};
use std::net::Ipv6Addr;
use std::{mem, thread};

use indicatif::ProgressBar;
use tokio::sync::mpsc;

use crate::common::decode;

/// Enough for the progress bar to know the length of most lists.
const READ_AHEAD_LINES: usize = 100_000;
/// Twice the longest URL, so that a line truncated here is still rejected as too long.
const MAX_LINE_BYTES: usize = 64 * 1024;

/// Yields each target as soon as it has been read, and counts it in `progress`.
pub fn read_targets(
    arguments: Vec<String>,
    progress: ProgressBar,
) -> mpsc::Receiver<io::Result<String>> {
    let (sender, receiver) = mpsc::channel(READ_AHEAD_LINES);
    progress.set_length(0);
    thread::spawn(move || {
        let send = |target| {
            progress.inc_length(1);
            sender.blocking_send(Ok(target)).map_err(io::Error::other)
        };
        let sent = arguments
            .into_iter()
            .try_for_each(|argument| match argument.as_str() {
                "-" => read_lines(send),
                _ => send(argument),
            });
        // If the receiver was dropped, the error cannot be reported.
        sent.or_else(|error| sender.blocking_send(Err(error))).ok()
    });
    receiver
}

fn read_lines(send: impl Fn(String) -> io::Result<()>) -> io::Result<()> {
    let mut line = Vec::new();
    for byte in BufReader::new(decode(io::stdin()))
        .bytes()
        .chain([Ok(b'\n')])
    {
        match byte? {
            b'\n' | b'\r' => match strip_comment(&String::from_utf8_lossy(&mem::take(&mut line))) {
                "" => {}
                target => send(target.to_owned())?,
            },
            byte if line.len() < MAX_LINE_BYTES => line.push(byte),
            _ => {}
        }
    }
    Ok(())
}

/// A `#` starts a comment at the start of a line or after a blank. Elsewhere it is a fragment.
fn strip_comment(line: &str) -> &str {
    // Joined files have a byte order mark in the middle.
    let is_blank = |character: char| character.is_whitespace() || character == '\u{feff}';
    let comment = line
        .match_indices('#')
        .map(|(index, _)| index)
        .find(|&index| line[..index].chars().next_back().is_none_or(is_blank));
    line[..comment.unwrap_or(line.len())].trim_matches(is_blank)
}

/// Makes an https URL of a bare host or address. Anything else is left for the client to judge.
pub fn to_url(target: &str) -> String {
    let target = target.trim();
    if target.parse::<Ipv6Addr>().is_ok() {
        return format!("https://[{target}]/");
    }
    let (authority, path) = target.split_at(target.find(['/', '?', '#']).unwrap_or(target.len()));
    let scheme = authority
        .split(':')
        .next()
        .unwrap_or_default()
        .to_lowercase();
    let has_scheme = matches!(scheme.as_str(), "http" | "https")
        || (authority.ends_with(':') && !path.is_empty())
        || authority.contains('@');
    match has_scheme {
        true => target.to_owned(),
        false => format!("https://{target}"),
    }
}
