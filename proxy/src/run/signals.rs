//! Forwards signals to the command, and reproduces its exit status.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode, ExitStatus};

use nix::libc::SI_KERNEL;
use nix::sys::prctl::set_dumpable;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill, raise};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;

/// Blocks the signals that [`wait_for_exit`] handles. Call it after the helper is spawned and
/// before any thread is, because both inherit the signal mask.
pub(super) fn block_signals() -> io::Result<SignalFd> {
    let others = [SIGCHLD, SIGHUP, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
    let signals = SigSet::from_iter(others.into_iter().chain(TERMINAL_SIGNALS));
    signals.thread_block()?;
    Ok(SignalFd::new(&signals)?)
}

pub(super) fn wait_for_exit(child: &mut Child, signals: &SignalFd) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let Some(info) = signals.read_signal()? else {
            continue;
        };
        let signal = Signal::try_from(info.ssi_signo as i32)?;
        let is_from_terminal = info.ssi_code == SI_KERNEL && TERMINAL_SIGNALS.contains(&signal);
        if signal != SIGCHLD && !is_from_terminal {
            kill(Pid::from_raw(child.id() as i32), signal).ok();
        }
    }
}

/// If a signal killed the command, raises it in this process, so that a shell sees the same status.
pub(super) fn propagate_status(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or_default() as u8);
    };
    if let Ok(signal) = Signal::try_from(number) {
        // A core dump of this process would overwrite the command's.
        set_dumpable(false).ok();
        raise(signal).ok();
        SigSet::from(signal).thread_unblock().ok();
    }
    ExitCode::from(128 + number as u8)
}

/// A terminal sends these to the whole foreground process group, which includes the command.
const TERMINAL_SIGNALS: [Signal; 3] = [SIGINT, SIGQUIT, SIGWINCH];
