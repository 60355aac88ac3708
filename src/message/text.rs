use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};
use http::HeaderMap;
use http::header::CONTENT_TYPE;

/// Decodes a body, or the start of one, as text in the charset that its `Content-Type` declares.
///
/// The charset is UTF-8 if none is declared or its name is unknown. As in browsers, a byte order
/// mark overrides the header and is removed. Bytes that are not valid in the charset become U+FFFD,
/// and so does a last character that was cut in half. An HTML `<meta>` tag is not read.
///
/// [`Response::text`](crate::Response::text) does this for a whole response, and
/// [`first_text`](crate::ResponseStream::first_text) for its start. Use this function for
/// [`partial_body`](crate::Error::partial_body).
///
/// ```
/// let mut headers = egress_guard::HeaderMap::new();
/// headers.insert("content-type", "text/plain; charset=ISO-8859-1".parse()?);
/// assert_eq!(egress_guard::decode_text(&headers, b"caf\xe9"), "café");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn decode_text<'a>(headers: &HeaderMap, body: &'a [u8]) -> Cow<'a, str> {
    get_encoding(headers).decode(body).0
}

/// Like [`decode_text`], but leaves out a last character that is incomplete.
pub(crate) fn decode_text_prefix(headers: &HeaderMap, prefix: &[u8]) -> String {
    let mut decoder = get_encoding(headers).new_decoder();
    let max_length = decoder.max_utf8_buffer_length(prefix.len());
    let mut text = String::with_capacity(max_length.unwrap_or(usize::MAX));
    _ = decoder.decode_to_string(prefix, &mut text, false);
    text.shrink_to_fit();
    text
}

fn get_encoding(headers: &HeaderMap) -> &'static Encoding {
    let mut lines = headers.get_all(CONTENT_TYPE).iter().rev();
    let declared = lines.find_map(|line| parse_charset(line.as_bytes()));
    declared.unwrap_or(UTF_8)
}

fn parse_charset(content_type: &[u8]) -> Option<&'static Encoding> {
    let mut is_quoted = false;
    let mut parameters = content_type.split(|&byte| {
        is_quoted ^= byte == b'"';
        !is_quoted && matches!(byte, b';' | b',')
    });
    let label = parameters.find_map(|parameter| {
        let (name, value) = str::from_utf8(parameter).ok()?.split_once('=')?;
        name.trim().eq_ignore_ascii_case("charset").then_some(value)
    })?;
    Encoding::for_label_no_replacement(label.trim().trim_matches(['"', '\'']).as_bytes())
}
