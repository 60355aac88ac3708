//! Content codings and charsets.

use std::io::Write;

use egress_guard::testing::Network;
use egress_guard::{Error, ErrorKind, Response, decode_text};
use flate2::Compression;
use flate2::write::{DeflateEncoder, ZlibEncoder};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn compression_is_requested_only_when_enabled() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let plain = network.client().build().unwrap();
    let compressing = network.client().accept_compression().build().unwrap();
    for (request, is_requested) in [
        (plain.get(URL), false),
        (plain.get(URL).accept_compression(), true),
        (compressing.get(URL).accept_compression(), true),
        (compressing.get(URL), true),
    ] {
        request.send().await.unwrap();
        let last = requests.last();
        let header_values = last.headers().get_all("accept-encoding");
        let all = "gzip, deflate, br, zstd";
        assert!(
            header_values
                .iter()
                .eq([if is_requested { all } else { "identity" }])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn each_coding_is_decoded_for_any_chunking() {
    let text = generate_text(100_000);
    let (start, rest) = text.split_at(9);
    let mut raw_deflate = DeflateEncoder::new(Vec::new(), Compression::default());
    raw_deflate.write_all(&text).unwrap();
    let mut cases = vec![
        ("Deflate", raw_deflate.finish().unwrap()),
        ("X-GZIP", encode_gzip(&text)),
        (
            "identity, gzip",
            [encode_gzip(start), encode_gzip(b""), encode_gzip(rest)].concat(),
        ),
        (
            "ZSTD",
            [
                encode_zstd(start),
                SKIPPABLE_FRAME.into(),
                encode_zstd(b""),
                encode_zstd(rest),
            ]
            .concat(),
        ),
        (
            "br\r\ncontent-encoding: gzip",
            encode_gzip(&encode_brotli(&text)),
        ),
    ];
    for coding in CODINGS {
        let encoded = encode_body(coding, &text);
        cases.push((coding, [&encoded[..], b"\0\0\r\n"].concat()));
        cases.push((coding, encoded));
    }
    for (coding, encoded) in cases {
        let label = format!("content-encoding: {coding}");
        let head = format!("HTTP/1.1 200 OK\r\n{label}\r\ntransfer-encoding: Chunked\r\n\r\n");
        let bytewise: Vec<_> = encoded.chunks(1).flat_map(encode_chunk).collect();
        for raw_response in [
            build_encoded_response(coding, &encoded),
            [head.as_bytes(), &bytewise, &encode_chunk(b"")].concat(),
        ] {
            let response = fetch_response(raw_response, text.len()).await.unwrap();
            assert!(*response.bytes() == text, "{coding}");
            assert_eq!(response.headers().get("content-encoding"), None);
            assert_eq!(response.headers().get("content-length"), None);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn unknown_coding_keeps_body_and_header() {
    let body = encode_gzip(b"hello");
    for coding in ["UTF-8", "none", "aws-chunked", "x, y, identity"] {
        let response = fetch_response(build_encoded_response(coding, &body), MAX_BODY_BYTES)
            .await
            .unwrap();
        assert_eq!(*response.bytes(), body);
        assert_eq!(response.headers()["content-encoding"], coding);
        assert_eq!(response.headers()["content-length"], body.len().to_string());
    }
}

#[tokio::test(start_paused = true)]
async fn mixed_codings_decode_known_and_keep_unknown() {
    for (coding, unknown) in [
        ("gzip, utf-8", "utf-8"),
        ("aws-chunked,gzip", "aws-chunked"),
    ] {
        let response = fetch_response(
            build_encoded_response(coding, &encode_gzip(b"hello")),
            MAX_BODY_BYTES,
        )
        .await
        .unwrap();
        assert_eq!(response.text(), "hello");
        let remaining = response.headers().get_all("content-encoding");
        assert!(remaining.iter().eq([unknown]), "{remaining:?}");
    }
    let encrypted = build_encoded_response("gzip, aes128gcm", b"not gzip");
    assert_error_kind(
        fetch_response(encrypted, MAX_BODY_BYTES).await,
        ErrorKind::Protocol,
    );
}

#[tokio::test(start_paused = true)]
async fn small_partial_brotli_body_reserves_no_window_memory() {
    let mut encoder = brotli::CompressorWriter::new(Vec::new(), 4096, 5, 24);
    for chunk in generate_text(20_000).chunks(2000) {
        encoder.write_all(chunk).unwrap();
        encoder.flush().unwrap();
    }
    let head = b"HTTP/1.1 200 OK\r\ncontent-encoding: br\r\n\r\n";
    let network = create_fixed_response_network([&head[..], encoder.get_ref()].concat());
    let client = network.client().build().unwrap();
    let mut stream = client.get(URL).stream().await.unwrap();
    let mut length = 0;
    while length < 20_000 {
        length += stream.chunk().await.unwrap().unwrap().len();
    }
    assert_eq!(client.stats().body_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn without_decoding_returns_encoded_bytes() {
    let body = encode_gzip(&[0; 100_000]);
    let network = create_fixed_response_network(build_encoded_response("gzip", &body));
    let plain = network.client().build().unwrap();
    let raw = network.client().without_decoding().build().unwrap();
    for request in [plain.get(URL).without_decoding(), raw.get(URL)] {
        let response = request.max_response_bytes(body.len()).send().await.unwrap();
        assert_eq!(*response.bytes(), body);
        assert_eq!(response.headers()["content-encoding"], "gzip");
        assert_eq!(response.headers()["content-length"], body.len().to_string());
    }
    let oversized = raw.get(URL).max_response_bytes(body.len() - 1);
    assert_error_kind(oversized.send().await, ErrorKind::TooLarge);
}

#[tokio::test(start_paused = true)]
async fn absent_body_is_not_decoded() {
    for coding in ["gzip", "br", "zstd", "br, br, br, br"] {
        let head = format!("HTTP/1.1 200 OK\r\ncontent-encoding: {coding}\r\n");
        let client =
            create_fixed_response_network(format!("{head}content-length: 99999999\r\n\r\n"))
                .client();
        let response = client.build().unwrap().head(URL).send().await.unwrap();
        assert_eq!(response.headers()["content-length"], "99999999");

        let client = create_fixed_response_network(format!(
            "{head}transfer-encoding: chunked\r\n\r\n0\r\n\r\n"
        ))
        .client();
        assert!(
            client
                .build()
                .unwrap()
                .get(URL)
                .send()
                .await
                .unwrap()
                .bytes()
                .is_empty()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn stream_is_decoded_in_bounded_chunks() {
    for coding in CODINGS {
        let network = create_fixed_response_network(build_encoded_response(
            coding,
            &encode_body(coding, &[0; 200_000]),
        ));
        let client = network.client().build().unwrap();
        let (mut stream, mut length) = (client.get(URL).stream().await.unwrap(), 0);
        while let Some(chunk) = stream.chunk().await.unwrap() {
            assert!(
                (1..=if coding.contains("br") {
                    128 << 10
                } else {
                    32 << 10
                })
                    .contains(&chunk.len()),
                "{coding}"
            );
            length += chunk.len();
        }
        assert_eq!(length, 200_000);
    }
}

#[tokio::test(start_paused = true)]
async fn oversized_body_yields_partial_body_of_limit_size() {
    for body in [vec![0; 1 << 20], generate_text(600_000)] {
        for coding in CODINGS {
            let raw_response = build_encoded_response(coding, &encode_body(coding, &body));
            // The larger caps lie on both sides of the point where brotli needs a wider window.
            for max_bytes in [MAX_BODY_BYTES, 192 << 10, (256 << 10) - 1] {
                let error = assert_error_kind(
                    fetch_response(raw_response.clone(), max_bytes).await,
                    ErrorKind::TooLarge,
                );
                assert!(error.partial_body() == &body[..max_bytes], "{coding}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn intermediate_layer_size_is_limited() {
    let limit = 2 * MAX_BODY_BYTES + 256 * 1024;
    for (size, is_within_limit) in [(limit, true), (limit + 1, false)] {
        let length = size as u32 - 8;
        let mut skipped = [&SKIPPABLE_FRAME[..4], &length.to_le_bytes()].concat();
        skipped.resize(size, 0);
        let result = fetch_response(
            build_encoded_response("zstd, gzip", &encode_gzip(&skipped)),
            MAX_BODY_BYTES,
        )
        .await;
        assert_eq!(result.is_ok(), is_within_limit);
    }
    let empty_blocks = b"\0\0\0\xff\xff".repeat(limit);
    for outer in ["gzip", "br", "zstd", "zstd, gzip"] {
        let raw_response = build_encoded_response(
            &format!("deflate, {outer}"),
            &encode_body(outer, &empty_blocks),
        );
        let error = assert_error_kind(
            fetch_response(raw_response, MAX_BODY_BYTES).await,
            ErrorKind::TooLarge,
        );
        assert!(
            error.to_string().contains("intermediate content coding"),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn gzip_member_and_zstd_frame_counts_are_limited() {
    for (coding, empty) in [("gzip", encode_gzip(b"")), ("zstd", SKIPPABLE_FRAME.into())] {
        let repeated = |count| {
            fetch_response(
                build_encoded_response(coding, &empty.repeat(count)),
                8 << 20,
            )
        };
        repeated(65_536).await.unwrap();
        assert_error_kind(repeated(65_537).await, ErrorKind::TooLarge);
    }
}

#[tokio::test(start_paused = true)]
async fn window_size_and_layer_count_are_limited() {
    let zstd_with = |window: u8| [&b"\x28\xb5\x2f\xfd\0"[..], &[window], b"\x11\0\0ok"].concat();
    let at_limit = fetch_response(
        build_encoded_response("zstd", &zstd_with(0x68)),
        MAX_BODY_BYTES,
    )
    .await;
    assert_eq!(at_limit.unwrap().text(), "ok");

    let four = "gzip, gzip, gzip, gzip";
    for (coding, body, expected_message) in [
        ("zstd", zstd_with(0x69), "over 8 MiB"),
        // An empty stream in the large-window extension, which HTTP does not use.
        ("br", b"\x11\xde".to_vec(), "corrupt"),
        (
            four,
            encode_body(four, b"ok"),
            "more than 3 content codings",
        ),
    ] {
        let error = assert_error_kind(
            fetch_response(build_encoded_response(coding, &body), MAX_BODY_BYTES).await,
            ErrorKind::Protocol,
        );
        assert!(error.to_string().contains(expected_message), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn corrupt_or_truncated_stream_fails() {
    let gzipped = encode_gzip(b"hello");
    let mut bad_checksum = gzipped.clone();
    bad_checksum[gzipped.len() - 5] ^= 1;
    let mut cases = vec![
        ("gzip", bad_checksum),
        ("gzip", [b" ", &gzipped[..]].concat()),
        ("gzip, br", encode_brotli(&gzipped[..gzipped.len() - 1])),
        ("deflate", b"\x03\0\x03\0".to_vec()),
    ];
    for coding in CODINGS {
        let encoded = encode_body(coding, b"hello");
        cases.extend((1..encoded.len()).map(|length| (coding, encoded[..length].to_vec())));
        cases.push((coding, [&encoded[..], b"junk"].concat()));
        cases.push((coding, b"plain text".to_vec()));
    }
    for (coding, body) in cases {
        let error = assert_error_kind(
            fetch_response(build_encoded_response(coding, &body), MAX_BODY_BYTES).await,
            ErrorKind::Protocol,
        );
        assert!(error.to_string().contains("corrupt"), "{coding}: {error}");
    }
}

#[tokio::test(start_paused = true)]
async fn partial_body_is_kept_after_decode_error() {
    let raw_response =
        build_encoded_response("gzip", &[&encode_gzip(b"hello")[..], b"junk"].concat());
    let error = assert_error_kind(
        fetch_response(raw_response, MAX_BODY_BYTES).await,
        ErrorKind::Protocol,
    );
    assert_eq!(error.partial_body(), "hello");
}

#[tokio::test(start_paused = true)]
async fn text_uses_declared_charset() {
    let (latin, utf8) = (&b"caf\xe9"[..], "café".as_bytes());
    for (types, body, text) in [
        (&["a/b; charset=Shift_JIS"][..], &b"\x93\xfa"[..], "日"),
        (&["a/b;CHARSET=\"ISO-8859-1\""], latin, "café"),
        (&["a/b ; x=y; charset = 'latin1' ;"], latin, "café"),
        (&["a/b; x=\";charset=gbk;\"; charset=latin1"], latin, "café"),
        (&["a/b; charset=latin1, a/b"], latin, "café"),
        (&["a/b; charset=gbk", "a/b; charset=latin1"], latin, "café"),
        (&["a/b; charset=latin1"], "\u{feff}café".as_bytes(), "café"),
        (&["a/b; charset=utf-8"], b"\xff\xfeh\0i\0", "hi"),
        (&["a/b; charset=unheard-of"], utf8, "café"),
        (&["a/b; xcharset=latin1"], utf8, "café"),
        (&[], utf8, "café"),
        (&[], latin, "caf\u{fffd}"),
    ] {
        let lines: Vec<_> = types.iter().map(|t| format!("content-type: {t}")).collect();
        let lines: Vec<_> = lines.iter().map(String::as_str).collect();
        let client = create_fixed_response_network(encode_response(&lines, body))
            .client()
            .build()
            .unwrap();
        let response = client.get(URL).send().await.unwrap();
        assert_eq!(response.text(), text, "{types:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn partial_body_uses_declared_charset() {
    let raw_response = encode_response(&["content-type: a/b; charset=sjis"], b"\x93\xfa\x96\x7b");
    let client = create_fixed_response_network(raw_response)
        .client()
        .build()
        .unwrap();

    let mut page = client.get(URL).stream().await.unwrap();
    let start = page.first_bytes(3).await.unwrap();
    assert_eq!(decode_text(page.headers(), &start), "日\u{fffd}");

    let result = client.get(URL).max_response_bytes(2).send().await;
    let error = assert_error_kind(result, ErrorKind::TooLarge);
    let text = decode_text(error.headers().unwrap(), error.partial_body());
    assert_eq!(text, "日");
}

async fn fetch_response(raw_response: Vec<u8>, max_bytes: usize) -> Result<Response, Error> {
    let client = create_fixed_response_network(raw_response)
        .client()
        .build()
        .unwrap();
    client.get(URL).max_response_bytes(max_bytes).send().await
}

fn build_encoded_response(coding: &str, body: &[u8]) -> Vec<u8> {
    encode_response(&[&format!("content-encoding: {coding}")], body)
}

/// Applies each of `codings`, which are listed as in `Content-Encoding`.
fn encode_body(codings: &str, data: &[u8]) -> Vec<u8> {
    (codings.split(", ")).fold(data.to_vec(), |data, coding| match coding {
        "gzip" => encode_gzip(&data),
        "deflate" => encode_zlib(&data),
        "br" => encode_brotli(&data),
        "zstd" => encode_zstd(&data),
        _ => panic!("no encoder for {coding}"),
    })
}

fn encode_zlib(data: &[u8]) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

fn encode_brotli(data: &[u8]) -> Vec<u8> {
    let mut encoder = brotli::CompressorWriter::new(Vec::new(), 4096, 5, 24);
    encoder.write_all(data).unwrap();
    encoder.into_inner()
}

fn encode_zstd(data: &[u8]) -> Vec<u8> {
    let mut encoded = vec![0; zstd_safe::compress_bound(data.len())];
    let length = zstd_safe::compress(&mut encoded[..], data, 3).unwrap();
    encoded.truncate(length);
    encoded
}

fn generate_text(length: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let words = [
        "All work and no play. ",
        "information ",
        "<div class=\"",
        "different ",
    ];
    let word_bytes = std::iter::repeat_with(|| words[random.usize(..words.len())].bytes());
    word_bytes.flatten().take(length).collect()
}

const MAX_BODY_BYTES: usize = 50_000;
const CODINGS: [&str; 6] = [
    "gzip",
    "deflate",
    "br",
    "zstd",
    "gzip, gzip",
    "zstd, br, deflate",
];
/// A zstd frame that decoders skip.
const SKIPPABLE_FRAME: &[u8] = b"\x50\x2a\x4d\x18\x02\0\0\0hi";
