use egress_guard::http::Response;
use egress_guard::{Bytes, middleware};
use http_body_util::{BodyExt, Full};

use crate::support::create_network;

recipe!("multipart");

#[tokio::test]
async fn forms_of_known_and_unknown_length_are_complete() {
    let network = create_network();
    network.host("files.example", async |_| Response::new(""));
    let http = middleware::client(network.client().build().unwrap()).unwrap();
    let csv = Bytes::from("a,b\r\n".repeat(50_000));
    // Mapping a body's frames hides its length.
    let stream = reqwest::Body::wrap(Full::new(csv.clone()).map_frame(|frame| frame));

    let parts = [
        (Part::bytes(csv.to_vec()), "content-length"),
        (Part::stream(stream), "transfer-encoding"),
    ];
    for (part, framing) in parts {
        upload_report(&http, "https://files.example/", part)
            .await
            .unwrap();

        let (head, body) = network.requests().pop().unwrap().into_parts();
        assert!(head.headers.contains_key(framing), "{framing}");
        let boundary = multer::parse_boundary(head.headers["content-type"].to_str().unwrap());
        let body = Full::new(body).into_data_stream();
        let mut form = multer::Multipart::new(body, boundary.unwrap());
        let title = form.next_field().await.unwrap().unwrap();
        assert_eq!(title.text().await.unwrap(), "March");
        let report = form.next_field().await.unwrap().unwrap();
        assert_eq!(report.file_name(), Some("march.csv"));
        assert_eq!(report.bytes().await.unwrap(), csv);
        assert!(form.next_field().await.unwrap().is_none());
    }
}
