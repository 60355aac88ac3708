//! Resolves a URL reference, such as a `Location` value, against a base URL.
//!
//! The rules are the WHATWG URL standard's, except for percent-encoding. `Url::join` encodes more
//! characters than [`Target::parse`] does, which invalidates a signed URL. The result is built as
//! text and parsed by `Target`, so it gets the same validation as any other URL.

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::url::{InvalidUrl, Target};

impl Target {
    /// Resolves `reference` against this URL. The result has no credentials and no dot segments.
    pub(crate) fn resolve(&self, reference: &[u8]) -> Result<Self, InvalidUrl> {
        let reference = encode_reference(reference);
        let (reference, query) = split_query(&reference);
        let (base_path, base_query) = split_query(self.path_and_query());
        let reference = reference.replace('\\', "/");
        let base_scheme = self.origin().scheme();
        let (scheme, rest) = split_scheme(&reference).unwrap_or((base_scheme, &reference));

        if rest.starts_with("//") || !scheme.eq_ignore_ascii_case(base_scheme) {
            let rest = rest.trim_start_matches('/');
            let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
            let (_userinfo, host_and_port) = authority.rsplit_once('@').unwrap_or(("", authority));
            let path = remove_dot_segments(path);
            return Self::parse_url(&format!("{scheme}://{host_and_port}/{path}{query}"));
        }

        let base_path = remove_dot_segments(&base_path[1..]);
        let (path, query) = match rest.strip_prefix('/') {
            Some(path) => (remove_dot_segments(path), query),
            None if rest.is_empty() && query.is_empty() => (base_path, base_query),
            None if rest.is_empty() => (base_path, query),
            None => {
                let directory = base_path.trim_end_matches(|character| character != '/');
                (remove_dot_segments(&format!("{directory}{rest}")), query)
            }
        };
        Self::parse_url(&format!("{}/{path}{query}", self.origin()))
    }
}

/// Removes surrounding whitespace and control bytes, tabs, line breaks and the fragment, and
/// percent-encodes the remaining bytes that are not printable ASCII.
fn encode_reference(reference: &[u8]) -> String {
    const NOT_PRINTABLE: &AsciiSet = &CONTROLS.add(b' ');

    let end = reference.iter().rposition(|&byte| byte > b' ');
    let trimmed = &reference[..end.map_or(0, |index| index + 1)];
    let bytes: Vec<u8> = (trimmed.iter().copied())
        .skip_while(|&byte| byte <= b' ')
        .take_while(|&byte| byte != b'#')
        .filter(|byte| !matches!(byte, b'\t' | b'\n' | b'\r'))
        .collect();
    percent_encode(&bytes, NOT_PRINTABLE).to_string()
}

/// Splits `text` before its first `?`. The second part is empty if there is no query.
fn split_query(text: &str) -> (&str, &str) {
    text.split_at(text.find('?').unwrap_or(text.len()))
}

fn split_scheme(reference: &str) -> Option<(&str, &str)> {
    let (scheme, rest) = reference.split_once(':')?;
    let is_scheme = scheme.starts_with(|first: char| first.is_ascii_alphabetic())
        && (scheme.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
    is_scheme.then_some((scheme, rest))
}

/// Resolves `.` and `..`, also when written with `%2e`. Both paths omit the leading slash.
fn remove_dot_segments(path: &str) -> String {
    let mut segments = Vec::new();
    let mut ends_with_dot_segment = false;
    for segment in path.split('/') {
        let decoded = segment.to_ascii_lowercase().replace("%2e", ".");
        ends_with_dot_segment = matches!(decoded.as_str(), "." | "..");
        if !ends_with_dot_segment {
            segments.push(segment);
        } else if decoded == ".." {
            segments.pop();
        }
    }
    if ends_with_dot_segment {
        segments.push("");
    }
    segments.join("/")
}
