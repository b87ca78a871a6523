//! The sandbox of a run, which keeps it from changing the host or leaving anything behind.
//!
//! The recording process gets network, mount and process namespaces of its own. None has a name, so each ends with its
//! last process. A cleanup process (the "janitor") waits on a pipe from this process. When the pipe closes, even
//! because this process was killed, it kills the run and deletes the nodes' data.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::process::output_of;
use crate::run::RunPlan;

/// `$0` is the run's process group, and `$1` its scratch directory. The script sleeps before it deletes the directory
/// because a killed process may still finish one more system call.
const CLEANUP_SCRIPT: &str =
    r#"trap '' HUP INT TERM; read -r _; kill -s KILL -- "-$0" 2>/dev/null && sleep 0.5; rm -rf -- "$1""#;
/// Each program that the sandbox needs, with the Debian package that provides it.
const REQUIRED_PROGRAMS: [(&str, &str); 5] =
    [("unshare", "util-linux"), ("nsenter", "util-linux"), ("mount", "mount"), ("ip", "iproute2"), ("nft", "nftables")];
/// For each kernel feature that the sandbox needs, a script that tries it and the advice to print if that fails.
const REQUIRED_KERNEL_FEATURES: [(&str, &str); 4] = [
    (
        "true",
        "Namespaces are not allowed here. Run as root (in a container, with --privileged), or allow user namespaces: \
         set user.max_user_namespaces above 0, on Debian kernel.unprivileged_userns_clone=1, and on Ubuntu \
         kernel.apparmor_restrict_unprivileged_userns=0, all with sysctl -w.",
    ),
    (
        "ip link add name near type veth peer name far; echo 1 >/proc/sys/net/ipv4/ip_forward",
        "The kernel cannot link and route namespaces. As root, run: modprobe veth",
    ),
    (
        "nft 'table ip probe { chain probe { type filter hook forward priority 0; \
         numgen random mod 2 0 counter drop; }; }'",
        "The kernel cannot drop packets with nftables. As root, run: modprobe -a nf_tables nft_numgen",
    ),
    (
        "mount --bind /dev/null /proc/sys/kernel/random/boot_id",
        "A node cannot be given a boot id of its own, since mounts are forbidden even in a namespace. Run as root.",
    ),
];

/// The scratch directory and the processes of one run. Dropping it removes both.
pub struct Sandbox {
    scratch: TempDir,
    cleanup_process: Option<Child>,
}

impl Sandbox {
    pub fn new() -> Result<Self> {
        let scratch = TempDir::with_prefix("jepsen-").context("cannot make a directory for the nodes' data")?;
        Ok(Self { scratch, cleanup_process: None })
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Starts the recording process, and waits until the run is over and its history is written.
    pub fn record(&mut self, plan: &RunPlan) -> Result<()> {
        let program = env::current_exe()?;
        let mut command = if plan.setup.loopback { Command::new(program) } else { in_namespaces(&program) };
        // A process group of its own keeps Ctrl-C from reaching the nodes, as a fault that the history would not show.
        command.arg("record").arg(serde_json::to_string(plan)?).stdin(Stdio::null()).process_group(0);
        let mut recorder = command.spawn().context("cannot start the run")?;
        let mut cleanup = Command::new("sh");
        cleanup.args(["-c", CLEANUP_SCRIPT, &recorder.id().to_string()]).arg(self.scratch());
        let cleanup_process = cleanup.stdin(Stdio::piped()).process_group(0).spawn();
        if cleanup_process.is_err() {
            // Nothing else would end the run. If the kill fails too, the error from sh is still the one to report.
            let _ = recorder.kill();
        }
        self.cleanup_process = Some(cleanup_process.context("cannot run sh")?);
        let status = recorder.wait()?;
        ensure!(status.success(), "the run ended early ({status}); what it recorded is in {}", plan.folder.display());
        Ok(())
    }

    pub fn copy_scratch_to(&self, destination: &Path) -> Result<()> {
        output_of(Command::new("cp").arg("-R").arg(self.scratch()).arg(destination))?;
        Ok(())
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if let Some(cleanup_process) = &mut self.cleanup_process {
            // `wait` first closes the pipe, which starts the cleanup. A destructor can do nothing about an error.
            let _ = cleanup_process.wait();
        }
    }
}

/// Checks that this machine can give each node a network of its own. The error says what to install or change.
pub fn require_namespaces() -> Result<()> {
    const LOOPBACK_HINT: &str = "Or add --loopback, which runs only the process and file faults.";
    let is_installed = |program: &str| env::split_paths(&search_path()).any(|folder| folder.join(program).is_file());
    let missing = REQUIRED_PROGRAMS.iter().filter(|(program, _)| !is_installed(program));
    let (programs, mut packages): (Vec<&str>, Vec<&str>) = missing.copied().unzip();
    packages.dedup();
    if !programs.is_empty() {
        let programs = programs.join(", ");
        let packages = packages.join(" ");
        let advice = format!("On Debian or Ubuntu, run: sudo apt-get install {packages}");
        bail!("network faults need {programs}. {advice}\n{LOOPBACK_HINT}");
    }
    for (script, advice) in REQUIRED_KERNEL_FEATURES {
        if let Err(error) = output_of(in_namespaces(Path::new("sh")).args(["-ec", script])) {
            bail!("{error:#}\n{advice}\n{LOOPBACK_HINT}");
        }
    }
    Ok(())
}

/// A command that runs `program` as process 1 of new network, mount and process namespaces.
fn in_namespaces(program: &Path) -> Command {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]).arg(program).env("PATH", search_path());
    command
}

/// `PATH` plus the directories of `ip` and `nft`, which Debian leaves out of an ordinary user's path.
fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}
