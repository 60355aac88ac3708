//! File descriptor exhaustion.

use std::fs::File;

use egress_guard::{Delivery, ErrorKind, Phase};
use futures_util::future::join_all;
use rlimit::Resource;

use crate::process::{count_open_descriptors, run_exclusively};
use crate::support::assert_error_kind;
use crate::support::loopback::{ALLOWED_IP, LoopbackFixture};

#[test]
#[ignore = "exhausts the process's file descriptors"]
fn descriptor_exhaustion_is_transient_overload() {
    run_exclusively(async {
        let loopback = LoopbackFixture::new().await;
        loopback.dns.set_addresses("a.test", &[ALLOWED_IP], 30);
        loopback.dns.set_addresses("b.test", &[ALLOWED_IP], 30);
        let (connected_server, unconnected_server) = (
            loopback.start_ok_server().await,
            loopback.start_ok_server().await,
        );
        let uncached_url = unconnected_server.url().replace("a.test", "b.test");
        let client = || loopback.client_builder().build().unwrap();

        let (new_client, dns_cached_client, pooled_client) = (client(), client(), client());
        dns_cached_client
            .check(unconnected_server.url())
            .await
            .unwrap();

        let exhaustion = DescriptorExhaustion::begin();
        for (client, url, phase) in [
            (&dns_cached_client, unconnected_server.url(), Phase::Connect),
            (&dns_cached_client, uncached_url.clone(), Phase::Resolve),
            (&new_client, unconnected_server.url(), Phase::Resolve),
        ] {
            let error = assert_error_kind(client.post(url).send().await, ErrorKind::Overloaded);
            assert_eq!(
                (error.phase(), error.delivery()),
                (phase, Delivery::NotSent)
            );
            assert!(error.is_transient());
        }
        drop(exhaustion);

        // Idle connections are closed to free descriptors, whichever client needs them.
        for client in [&pooled_client, &client()] {
            join_all((0..4).map(|_| pooled_client.get(connected_server.url()).send())).await;
            let _exhaustion = DescriptorExhaustion::begin();
            let pooled = pooled_client.get(connected_server.url()).send().await;
            assert!(pooled.unwrap().receipt().hops[0].reused);
            let response = client.post(unconnected_server.url()).send().await;
            assert_eq!(response.unwrap().text(), "ok");
        }

        // Recovery is immediate: the failure must not be cached, nor the nameserver marked as
        // failed.
        for client in [&dns_cached_client, &new_client] {
            assert_eq!(
                client
                    .post(unconnected_server.url())
                    .send()
                    .await
                    .unwrap()
                    .text(),
                "ok"
            );
        }
        dns_cached_client.check(uncached_url).await.unwrap();
    });
}

/// Lowers `RLIMIT_NOFILE` and holds every remaining descriptor, until it is dropped.
struct DescriptorExhaustion {
    _files: Vec<File>,
    limits: (u64, u64),
}

impl DescriptorExhaustion {
    fn begin() -> Self {
        let limits = Resource::NOFILE.get().unwrap();
        let lowered = count_open_descriptors() + 64;
        Resource::NOFILE.set(lowered as u64, limits.1).unwrap();
        let files = (0..lowered).map_while(|_| File::open("/dev/null").ok());
        Self {
            _files: files.collect(),
            limits,
        }
    }
}

impl Drop for DescriptorExhaustion {
    fn drop(&mut self) {
        Resource::NOFILE.set(self.limits.0, self.limits.1).unwrap();
    }
}
