//! Two network namespaces, joined by a veth pair and to nothing else.
//!
//! The command's namespace routes everything but loopback to the gateway namespace, where every
//! address is local. A wildcard listener there accepts connections to any destination, and leaves
//! all ports free for the command's own servers.

use std::error::Error;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use egress_guard::IpNet;
use futures_util::TryStreamExt;
use nix::sched::{CloneFlags, unshare};
use rtnetlink::packet_route::address::AddressFlags;
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::{AddressMessageBuilder, Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};
use socket2::{Domain, Socket, Type};

/// The address in the proxy variables.
pub(super) const PROXY_ADDRESS: SocketAddr = SocketAddr::new(IPV4.gateway, 4750);
/// The first is systemd-resolved's address, and the second is libc's default without resolv.conf.
pub(super) const NAMESERVERS: [Ipv4Addr; 2] = [Ipv4Addr::new(127, 0, 0, 53), Ipv4Addr::LOCALHOST];

/// Moves this process into the command's namespace. Returns a DNS socket for each of
/// [`NAMESERVERS`], followed by a listener for each of `ports`.
pub(super) async fn create_network(ports: &[u16]) -> Result<Vec<Socket>, Box<dyn Error>> {
    // Only its sockets keep the gateway namespace alive, so it is destroyed when the parent exits.
    let gateway = enter_new_namespace().await?;
    let listeners = ports.iter().map(|&port| bind_wildcard_listener(port));
    let listeners = listeners.collect::<io::Result<Vec<_>>>()?;
    let command = enter_new_namespace().await?;

    let veth = LinkVeth::new("eth0", "gateway").ifindex(COMMAND_INTERFACE);
    let veth = veth.setns_by_pid(std::process::id()).build();
    let created = gateway.link().add(veth).execute().await;
    created
        .map_err(|error| format!("cannot create a veth pair (kernel module `veth`): {error}"))?;
    set_link_up(&gateway, "gateway").await?;
    set_link_up(&command, "eth0").await?;
    let link = gateway.link().dump().match_name("gateway");
    let link = std::pin::pin!(link.execute()).try_next().await?;
    let interface = link.ok_or("the veth peer is missing")?.header.index;

    configure_subnet(&IPV4, &command, &gateway, interface).await?;
    // This fails where IPv6 is disabled, and the command then has only IPv4.
    let _ = configure_subnet(&IPV6, &command, &gateway, interface).await;

    let mut sockets = Vec::new();
    for address in NAMESERVERS {
        sockets.push(UdpSocket::bind((address, 53))?.into());
    }
    sockets.extend(listeners);
    Ok(sockets)
}

/// Returns a netlink handle that stays attached to the new namespace.
async fn enter_new_namespace() -> Result<Handle, Box<dyn Error>> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    set_link_up(&handle, "lo").await?;
    Ok(handle)
}

async fn set_link_up(handle: &Handle, name: &str) -> Result<(), rtnetlink::Error> {
    let link = LinkUnspec::new_with_name(name).up().build();
    handle.link().set(link).execute().await
}

async fn configure_subnet(
    subnet: &Subnet,
    command: &Handle,
    gateway: &Handle,
    gateway_interface: u32,
) -> Result<(), Box<dyn Error>> {
    for (handle, interface, address) in [
        (command, COMMAND_INTERFACE, subnet.command),
        (gateway, gateway_interface, subnet.gateway),
    ] {
        let address = AddressMessageBuilder::<IpAddr>::new()
            .address(address, subnet.prefix_length)
            .ifindex(interface)
            .flags(AddressFlags::NoDad);
        handle.address().add(address.build()).execute().await?;
    }
    let new_route = RouteMessageBuilder::<IpAddr>::new_static;
    let default_route = new_route().gateway(subnet.gateway);
    let local_route = new_route()
        .destination_prefix(subnet.unspecified, 0)
        .kind(RouteType::Local)
        .scope(RouteScope::Host)
        .output_interface(LOOPBACK_INTERFACE);
    // More specific than `local_route`, so that replies reach the command.
    let return_route = new_route()
        .destination_prefix(subnet.command, IpNet::from(subnet.command).prefix_len())
        .scope(RouteScope::Link)
        .output_interface(gateway_interface);
    for (handle, route) in [
        (command, default_route),
        (gateway, return_route.table_id(LOCAL_TABLE)),
        (gateway, local_route.table_id(LOCAL_TABLE)),
    ] {
        handle.route().add(route.build()).execute().await?;
    }
    Ok(())
}

fn bind_wildcard_listener(port: u16) -> io::Result<Socket> {
    let (socket, address) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(socket) => socket
            .set_only_v6(false)
            .map(|()| (socket, IPV6.unspecified))?,
        Err(_) => (
            Socket::new(Domain::IPV4, Type::STREAM, None)?,
            IPV4.unspecified,
        ),
    };
    socket.bind(&SocketAddr::new(address, port).into())?;
    socket.listen(4096)?;
    Ok(socket)
}

/// The addresses of the veth pair in one address family.
struct Subnet {
    gateway: IpAddr,
    command: IpAddr,
    unspecified: IpAddr,
    prefix_length: u8,
}

const IPV4: Subnet = Subnet {
    gateway: IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1)),
    command: IpAddr::V4(Ipv4Addr::new(198, 18, 0, 2)),
    unspecified: IpAddr::V4(Ipv4Addr::UNSPECIFIED),
    prefix_length: 30,
};
const IPV6: Subnet = Subnet {
    gateway: IpAddr::V6(Ipv6Addr::new(0xfd65, 0x6772, 0x6573, 0, 0, 0, 0, 1)),
    command: IpAddr::V6(Ipv6Addr::new(0xfd65, 0x6772, 0x6573, 0, 0, 0, 0, 2)),
    unspecified: IpAddr::V6(Ipv6Addr::UNSPECIFIED),
    prefix_length: 64,
};
const LOOPBACK_INTERFACE: u32 = 1;
/// Differs from the peer's index. With equal indices, Linux delays carrier changes by up to 1 s.
const COMMAND_INTERFACE: u32 = 100;
/// `RT_TABLE_LOCAL`.
const LOCAL_TABLE: u32 = 255;
