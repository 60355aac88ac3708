//! Reads the files that the flags name. Every message starts with the file's path.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use egress_guard::{Policy, TlsConfig};
use egress_guard_proxy::Tokens;

pub fn load_policy(path: &Path) -> Result<Policy, String> {
    let text = read_text(path)?;
    // A failed or unfinished write leaves an empty file, which would remove every restriction.
    if text.trim().is_empty() {
        let problem = "the policy file is empty: for the default policy, write `version = 1`";
        return Err(format_file_error(path, problem));
    }
    toml::from_str(&text).map_err(|error| format_file_error(path, error))
}

pub fn load_tokens(path: &Path) -> Result<Tokens, String> {
    read_text(path)?
        .parse()
        .map_err(|error| format_file_error(path, error))
}

/// The bundled roots, and those in `paths`.
pub fn load_tls_config(paths: &[PathBuf]) -> Result<TlsConfig, String> {
    let mut tls = TlsConfig::builder();
    for path in paths {
        let pem = read_text(path)?;
        // Parse each file separately first, so that an error can name the file.
        let single_file_config = TlsConfig::builder().add_roots_pem(&pem).build();
        single_file_config.map_err(|error| format_file_error(path, error))?;
        tls = tls.add_roots_pem(pem);
    }
    tls.build().map_err(|error| error.to_string())
}

/// Reads a file as UTF-8, or as UTF-16 if it starts with that byte order mark.
fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format_file_error(path, error))?;
    match bytes.len() as u64 > MAX_FILE_BYTES {
        true => Err(format_file_error(path, "larger than 16 MiB")),
        false => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
    }
}

/// `problem` may quote the file, so control characters are replaced before they reach a terminal.
fn format_file_error(path: &Path, problem: impl Display) -> String {
    let text = format!("{}: {problem}", path.display());
    text.trim_end()
        .replace(|c: char| c.is_control() && c != '\n', " ")
}

const MAX_FILE_BYTES: u64 = 16 << 20;
