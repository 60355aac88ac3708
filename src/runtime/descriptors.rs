/// How many files and sockets this process may have open.
pub(crate) fn get_descriptor_limit() -> usize {
    #[cfg(unix)]
    if let Ok((soft, _hard)) = rlimit::Resource::NOFILE.get() {
        return soft.try_into().unwrap_or(usize::MAX);
    }
    // Windows sets no such limit. This is its default number of ports for outgoing connections.
    16_384
}
