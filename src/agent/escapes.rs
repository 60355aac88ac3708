//! Decodes JSON, URL and HTML escapes.

use std::ops::Range;

/// Which kinds of escape to decode.
#[derive(Clone, Copy)]
pub(super) struct Escapes {
    json: bool,
    url: UrlDepth,
    html: bool,
}

/// How many levels of percent-encoding to decode.
#[derive(Clone, Copy, PartialEq)]
enum UrlDepth {
    Never,
    Once,
    /// Every level, so `%252F` is `/`.
    Fully,
}

impl Escapes {
    pub(super) const URL: Self = Self {
        json: false,
        url: UrlDepth::Once,
        html: false,
    };

    /// Every combination of the kinds that may occur in `text`, including none of them.
    ///
    /// Decoding every kind at once is not enough. JSON writes the password `100%25/` as `100%25\/`,
    /// which matches only if `\/` is decoded and `%25` is not.
    pub(super) fn list_combinations(text: &str) -> Vec<Self> {
        let list_flags = |prefix: char| &[false, true][..=usize::from(text.contains(prefix))];
        let max_depth = usize::from(text.contains('%')) + usize::from(text.contains("%25"));
        let mut combinations = Vec::new();
        for &json in list_flags('\\') {
            for &url in &[UrlDepth::Never, UrlDepth::Once, UrlDepth::Fully][..=max_depth] {
                combinations.extend(list_flags('&').iter().map(|&html| Self { json, url, html }));
            }
        }
        combinations
    }

    /// The byte range of each character or escape in `text`, and the character that it encodes.
    /// The character is `None` if [`Self::retains`] is false for it.
    pub(super) fn decode_characters(
        self,
        text: &str,
    ) -> impl Iterator<Item = (Range<usize>, Option<char>)> {
        let mut start = 0;
        std::iter::from_fn(move || {
            let (character, rest) = self.decode_first(&text[start..])?;
            let source_range = start..text.len() - rest.len();
            start = source_range.end;
            Some((source_range, Some(character).filter(|&c| self.retains(c))))
        })
    }

    pub(super) fn decode(self, text: &str) -> String {
        self.decode_characters(text)
            .filter_map(|(_, c)| c)
            .collect()
    }

    /// Backslashes are dropped when JSON escapes are decoded. Each level of JSON nested in a JSON
    /// string doubles them, so their number cannot be matched.
    pub(super) fn retains(self, character: char) -> bool {
        !self.json || character != '\\'
    }

    /// Decodes `text` as if preceded by a `%`, `&` or `\` that forms an escape with its start. For
    /// example, `100%` followed by `41bc` decodes as `100Abc`.
    pub(super) fn decode_with_escape_prefix(self, text: &str) -> impl Iterator<Item = String> {
        ['%', '&', '\\'].into_iter().filter_map(move |prefix| {
            let joined = format!("{prefix}{text}");
            let (character, rest) = self.decode_first(&joined)?;
            (rest.len() < text.len()).then(|| format!("{character}{rest}"))
        })
    }

    fn decode_first(self, text: &str) -> Option<(char, &str)> {
        let mut characters = text.chars();
        let first = characters.next()?;
        let unescaped = match first {
            '\\' if self.json => decode_json_escape(text),
            '%' if self.url != UrlDepth::Never => decode_url_escape(text, self.url),
            '&' if self.html => decode_html_escape(text),
            _ => None,
        };
        unescaped.or(Some((first, characters.as_str())))
    }
}

/// Decodes one JSON escape. It consumes a whole run of backslashes, which keeps the time linear.
fn decode_json_escape(text: &str) -> Option<(char, &str)> {
    fn parse_code_unit(text: &str) -> Option<(u16, &str)> {
        let escape = text.strip_prefix('\\')?.trim_start_matches('\\');
        let (digits, rest) = escape.strip_prefix('u')?.split_at_checked(4)?;
        Some((u16::from_str_radix(digits, 16).ok()?, rest))
    }
    let code_point =
        parse_code_unit(text).and_then(|(first, rest)| match char::from_u32(first.into()) {
            Some(character) => Some((character, rest)),
            None => {
                let (second, rest) = parse_code_unit(rest)?;
                Some((char::decode_utf16([first, second]).next()?.ok()?, rest))
            }
        });
    let rest = text.trim_start_matches('\\');
    code_point.or(Some(match rest.chars().next() {
        Some(quoted @ ('"' | '/')) => (quoted, &rest[1..]),
        _ => ('\\', rest),
    }))
}

/// Decodes one percent-encoded character, as UTF-8 or, failing that, as Latin-1.
fn decode_url_escape(text: &str, depth: UrlDepth) -> Option<(char, &str)> {
    let (mut bytes, mut rest) = ([0; 4], text);
    for index in 0..4 {
        let Some(next) = decode_url_byte(rest, depth) else {
            break;
        };
        (bytes[index], rest) = next;
        if let Ok(character) = str::from_utf8(&bytes[..=index]) {
            return Some((character.chars().next()?, rest));
        }
    }
    decode_url_byte(text, depth).map(|(byte, rest)| (byte.into(), rest))
}

fn decode_url_byte(text: &str, depth: UrlDepth) -> Option<(u8, &str)> {
    fn parse_hex_byte(text: &str) -> Option<(u8, &str)> {
        let (digits, rest) = text.split_at_checked(2)?;
        Some((u8::from_str_radix(digits, 16).ok()?, rest))
    }
    let (mut byte, mut rest) = parse_hex_byte(text.strip_prefix('%')?)?;
    while depth == UrlDepth::Fully
        && byte == b'%'
        && let Some(inner) = parse_hex_byte(rest)
    {
        (byte, rest) = inner;
    }
    Some((byte, rest))
}

fn decode_html_escape(text: &str) -> Option<(char, &str)> {
    let mut prefix = text.bytes().take("&#x10ffff;".len());
    let end = prefix.position(|byte| byte == b';')?;
    let parse_code_point = |digits, radix| char::from_u32(u32::from_str_radix(digits, radix).ok()?);
    let name = &text[1..end];
    let character = match name.strip_prefix('#') {
        Some(number) => match number.strip_prefix(['x', 'X']) {
            Some(digits) => parse_code_point(digits, 16)?,
            None => parse_code_point(number, 10)?,
        },
        None => ENTITIES.iter().find(|(known, _)| *known == name)?.1,
    };
    Some((character, &text[end + 1..]))
}

/// HTML's named character references for ASCII punctuation.
#[rustfmt::skip]
const ENTITIES: [(&str, char); 35] = [
    ("excl", '!'), ("quot", '"'), ("num", '#'), ("dollar", '$'), ("percnt", '%'), ("amp", '&'),
    ("apos", '\''), ("lpar", '('), ("rpar", ')'), ("ast", '*'), ("plus", '+'), ("comma", ','),
    ("period", '.'), ("sol", '/'), ("colon", ':'), ("semi", ';'), ("lt", '<'), ("equals", '='),
    ("gt", '>'), ("quest", '?'), ("commat", '@'), ("lsqb", '['), ("lbrack", '['), ("bsol", '\\'),
    ("rsqb", ']'), ("rbrack", ']'), ("Hat", '^'), ("lowbar", '_'), ("grave", '`'), ("lcub", '{'),
    ("lbrace", '{'), ("vert", '|'), ("verbar", '|'), ("rcub", '}'), ("rbrace", '}'),
];
