//! The socket between the parent and the helper. Its messages have a fixed order:
//!
//! 1. The helper sends an empty message once it has a user namespace.
//! 2. The parent writes the id maps, and sends an empty message.
//! 3. The helper sends the DNS sockets, and then one listener for each port.
//! 4. The parent sends its standard input, and the helper executes the command.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// Each message is one byte, with at most one descriptor.
#[derive(Debug)]
pub(super) struct Channel(pub(super) UnixStream);

impl Channel {
    pub(super) fn send_message(&self, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptors));
        let data = [IoSlice::new(&[0])];
        sendmsg(&self.0, &data, &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub(super) fn send_descriptor(&self, descriptor: impl AsFd) -> io::Result<()> {
        self.send_message(&[descriptor.as_fd()])
    }

    /// Fails with `UnexpectedEof` if the other process has exited.
    pub(super) fn receive_message(&self) -> io::Result<Option<OwnedFd>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
        let data = &mut [IoSliceMut::new(&mut byte)];
        if recvmsg(&self.0, data, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        }))
    }

    pub(super) fn receive_descriptor<T: From<OwnedFd>>(&self) -> io::Result<T> {
        let problem = "too many open files: raise `ulimit -n`, or name fewer ports in the policy";
        let descriptor = self.receive_message()?;
        descriptor.map(T::from).ok_or(io::Error::other(problem))
    }
}
