//! Tests of the recipes in `docs/sdks.md`. Each module includes its block straight from that page.

#![cfg(test)]

macro_rules! recipe {
    ($name:literal) => {
        include!(concat!(env!("OUT_DIR"), "/recipes/", $name, ".rs"));
    };
}

mod blocking;
mod mcp_oauth;
mod mcp_transport;
mod multipart;
mod oauth;
mod old_reqwest;
mod providers;
mod retry;
mod support;
mod webhooks;
