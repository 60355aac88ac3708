//! How tenants share the nameserver and the cache, in memory and under paused time.

use std::collections::HashMap;
use std::future::pending;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use egress_guard::testing::Network;
use egress_guard::{Client, ClientBuilder, ErrorKind, Lookup, Phase, Resolve};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

/// Simulates dnsmasq: it has capacity for 75 lookups of two queries, deduplicates them by name, and
/// expires an unanswered one after 10 s. Names that start with `dead` are never answered.
#[derive(Clone)]
struct Forwarder {
    latency: Duration,
    expiry_times: Arc<Mutex<HashMap<String, Instant>>>,
}

impl Resolve for Forwarder {
    async fn resolve(&self, name: &str) -> io::Result<Lookup> {
        let is_unanswered = name.starts_with("dead");
        let time = if is_unanswered {
            secs(10)
        } else {
            self.latency
        };
        {
            let (mut pending_queries, now) = (self.expiry_times.lock().unwrap(), Instant::now());
            pending_queries.retain(|_, until| now < *until);
            if pending_queries.len() == 75 {
                return Err(io::Error::other("refused"));
            }
            pending_queries.entry(name.into()).or_insert(now + time);
        }
        sleep(time).await;
        match is_unanswered {
            true => Err(io::ErrorKind::TimedOut.into()),
            false => Ok(Lookup::new([parse_ip(PUBLIC_IP)], secs(30))),
        }
    }
}

fn create_builder_with_forwarder(latency: Duration) -> ClientBuilder {
    let expiry_times = Arc::default();
    Network::new().client().resolver(Forwarder {
        latency,
        expiry_times,
    })
}

/// Resolves `count` uncached names concurrently, and returns the elapsed time. Panics on a failure.
async fn resolve_all(client: &Client, prefix: &str, count: usize) -> Duration {
    let start_time = Instant::now();
    let checks = (0..count).map(|n| client.check(format!("https://{prefix}-{n}.example")));
    for result in join_all(checks).await {
        result.unwrap();
    }
    start_time.elapsed()
}

/// Spawns `count` tasks that look up new unanswered names, each for at most `lookup_timeout`.
fn spawn_unanswered_lookups(client: &Client, prefix: &str, count: usize, lookup_timeout: Duration) {
    for n in 0..count {
        let (client, prefix) = (client.clone(), format!("dead-{prefix}-{n}"));
        tokio::spawn(async move {
            for round in 0..1000 {
                let check = client.check(format!("https://{prefix}-{round}.example"));
                timeout(lookup_timeout, check).await.ok();
            }
        });
    }
}

#[tokio::test(start_paused = true)]
async fn healthy_lookups_are_fast_and_within_nameserver_capacity() {
    let client = create_builder_with_forwarder(ms(20)).build().unwrap();
    assert!(resolve_all(&client.tenant("one"), "a", 2000).await < ms(1400));
    assert!(resolve_all(&client, "b", 2000).await < ms(700));

    let client = create_builder_with_forwarder(ms(500)).build().unwrap();
    assert!(resolve_all(&client.tenant("one"), "a", 400).await <= secs(7));
}

#[tokio::test(start_paused = true)]
async fn first_lookup_never_waits_for_other_tenants_names() {
    for lookup_timeout in [secs(30), ms(500)] {
        let client = create_builder_with_forwarder(ms(20)).build().unwrap();
        for name in (0..8).map(|n| format!("noisy{n}")) {
            spawn_unanswered_lookups(&client.tenant(&name), &name, 60, lookup_timeout);
        }
        for round in 0..50 {
            sleep(ms(500)).await;
            let elapsed = resolve_all(&client.tenant("good"), &format!("r{round}"), 1).await;
            assert_eq!(elapsed, ms(20));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn burst_of_names_resolves_beside_eight_tenants_with_unanswered_names() {
    let client = create_builder_with_forwarder(ms(20)).build().unwrap();
    for name in (0..8).map(|n| format!("noisy{n}")) {
        spawn_unanswered_lookups(&client.tenant(&name), &name, 100, secs(30));
    }
    sleep(secs(1)).await;
    assert!(resolve_all(&client.tenant("good"), "a", 2000).await < secs(20));
}

#[tokio::test(start_paused = true)]
async fn busy_tenants_split_shared_permits() {
    let client = create_builder_with_forwarder(ms(20)).build().unwrap();
    let (first, second) = (client.tenant("first"), client.tenant("second"));
    let delayed_lookups = async {
        sleep(ms(200)).await;
        resolve_all(&second, "b", 440).await
    };
    let (_, elapsed) = tokio::join!(resolve_all(&first, "a", 4000), delayed_lookups);
    assert!(elapsed < ms(500), "{elapsed:?}");
}

#[tokio::test(start_paused = true)]
async fn healthy_names_resolve_beside_repeated_unanswered_names() {
    let tenant = create_builder_with_forwarder(ms(20))
        .build()
        .unwrap()
        .tenant("one");
    for round in 0..30 {
        let dead = (0..10).map(|n| tenant.check(format!("https://dead{n}.example")));
        timeout(ms(500), join_all(dead)).await.unwrap_err();
        assert_eq!(resolve_all(&tenant, &format!("r{round}"), 1).await, ms(20));
    }
}

#[tokio::test(start_paused = true)]
async fn permit_wait_counts_as_queue_time_until_query_expires() {
    let client = create_builder_with_forwarder(ms(20)).timeout(secs(8));
    let tenant = client.build().unwrap().tenant("one");
    let dead = (0..29).map(|n| tenant.check(format!("https://dead{n}.example")));
    timeout(ms(100), join_all(dead)).await.unwrap_err();

    assert_error_kind(tenant.check(URL).await, ErrorKind::Overloaded);
    let timings = &tenant.check(URL).await.unwrap().hops[0].timings;
    assert_eq!(timings.get(Phase::Queue), Some(secs(3)));
    assert_eq!(timings.get(Phase::Resolve), Some(ms(20)));
}

#[tokio::test(start_paused = true)]
async fn lookup_with_free_permit_ignores_zero_queue_timeout() {
    let client = create_fixed_response_network(OK_RESPONSE)
        .client()
        .queue_timeout(secs(0));
    let tenant = client.build().unwrap().tenant("one");
    tenant.get(URL).send().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn unanswered_names_of_many_tenants_or_none_do_not_block_other_lookups() {
    for has_tenant in [true, false] {
        let network = create_fixed_response_network(OK_RESPONSE);
        let client = network.client().build().unwrap();
        let get_handle = |name: &str| match has_tenant {
            true => client.tenant(name),
            false => client.clone(),
        };
        for name in (0..1000).map(|n| format!("n{n}.example")) {
            network.dns_with(&name, pending);
            tokio::spawn(get_handle(&name).get(format!("https://{name}")).send());
        }
        sleep(secs(2)).await;
        let response = get_handle("good").get(URL).send().await.unwrap();
        assert_eq!(response.receipt().elapsed, ms(0));
    }
}

#[tokio::test(start_paused = true)]
async fn only_timed_out_lookup_keeps_its_permit() {
    for (error_kind, expected) in [(io::ErrorKind::Other, 0), (io::ErrorKind::TimedOut, 11)] {
        let network = create_network();
        network.dns_with("bad.example", move || async move { Err(error_kind.into()) });
        let tenant = network
            .client()
            .dns_capacity(1)
            .build()
            .unwrap()
            .tenant("one");
        assert_error_kind(tenant.check("https://bad.example").await, ErrorKind::Dns);
        assert_eq!(tenant.check(URL).await.unwrap().queued(), secs(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn shared_lookup_continues_when_initiator_is_not_polled() {
    let client = create_builder_with_forwarder(ms(100)).build().unwrap();
    let mut unpolled_request = Box::pin(client.check(URL));
    timeout(ms(10), &mut unpolled_request).await.unwrap_err();
    assert_eq!(client.check(URL).await.unwrap().elapsed, ms(90));
}

#[tokio::test(start_paused = true)]
async fn resolver_panic_fails_only_its_lookup() {
    let network = create_network();
    network.dns_with("bad.example", async || panic!("on purpose"));
    let tenant = network.client().build().unwrap().tenant("one");
    assert_error_kind(tenant.check("https://bad.example").await, ErrorKind::Dns);
    tenant.check(URL).await.unwrap();
}

/// Some resolvers answer SERVFAIL for an internal name that does not exist.
#[tokio::test(start_paused = true)]
async fn failed_private_and_unknown_names_have_same_message() {
    let (failing, private) = (Network::new(), Network::new());
    failing.dns_with("a.example", async || Err(std::io::Error::other("SERVFAIL")));
    private.dns("a.example", [parse_ip(PRIVATE_IP)]);
    let mut messages = Vec::new();
    for network in [failing, private, Network::new()] {
        let client = network.client().build().unwrap();
        messages.push(client.get(URL).send().await.unwrap_err().to_string());
    }
    assert_eq!(messages, [messages[2].as_str(); 3]);
}
