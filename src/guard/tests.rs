use super::*;

#[test]
fn route_distinguishes_checked_peer_from_proxy_chosen_peer() {
    let address = SocketAddr::from(([45, 9, 0, 1], 443));
    let route = |addresses| Route {
        origin: Origin::parse(true, "a.example").unwrap(),
        addresses,
        pending_family: None,
    };
    let (pinned, by_name) = (route(Some(vec![address])), route(None));
    assert!(
        pinned.contains_peer(Peer::Checked(address))
            && !pinned.contains_peer(Peer::ChosenBy(address))
    );
    assert!(
        by_name.contains_peer(Peer::ChosenBy(address))
            && !by_name.contains_peer(Peer::Checked(address))
    );
}
