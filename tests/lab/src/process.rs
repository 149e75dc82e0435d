//! Child processes, scratch folders and ports. None outlives the process that made it.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use tokio::io::AsyncWriteExt;

use crate::wait::{eventually, within};

/// A server, with its output in a file.
pub struct Process {
    child: Mutex<Child>,
    log: PathBuf,
    _guardian: Guardian,
}

pub struct Folder {
    path: PathBuf,
    _guardian: Guardian,
}

/// The exit code and output of a command that has ended.
#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A shell that runs a clean-up command if this process ends without dropping the guardian. That
/// happens to statics, and on Ctrl-C or SIGKILL.
struct Guardian(Child);

impl Process {
    pub fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let file = File::options().append(true).create(true).open(&log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self {
            _guardian: Guardian::new("kill -9 \"$0\"", &child.id().to_string()),
            child: Mutex::new(child),
            log,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn assert_running(&self) {
        let exit = self.child.lock().try_wait().unwrap();
        assert!(exit.is_none(), "a server ended with {exit:?}:\n{}", self.log());
    }

    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    /// Stops the process with SIGSTOP, so that it keeps its sockets open and answers nothing.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    pub fn kill(&self) {
        let mut child = self.child.lock();
        let _ = child.kill();
        let _ = child.wait();
    }

    pub async fn exit(&self) -> ExitStatus {
        eventually("a process to exit", async || self.child.lock().try_wait().unwrap().ok_or(()))
            .await
    }

    /// Returns the CPU time of the process's live threads in seconds, with nanosecond resolution.
    pub fn cpu_time(&self) -> f64 {
        let run_time = |task: fs::DirEntry| {
            let stat = fs::read_to_string(task.path().join("schedstat")).ok()?;
            stat.split(' ').next()?.parse::<f64>().ok()
        };
        let tasks = fs::read_dir(format!("/proc/{}/task", self.id())).unwrap();
        tasks.flatten().filter_map(run_time).sum::<f64>() / 1e9
    }

    pub fn resident_kib(&self) -> f64 {
        self.status_kib("VmRSS:")
    }

    pub fn peak_resident_kib(&self) -> f64 {
        self.status_kib("VmHWM:")
    }

    fn status_kib(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    }

    fn signal(&self, signal: Signal) {
        self.assert_running();
        kill_process(Pid::from_child(&self.child.lock()), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<_> = log.lines().rev().take(30).collect();
            eprintln!("--- the end of {}", self.log.display());
            tail.iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}

impl Folder {
    pub fn new() -> Self {
        let path = tempfile::Builder::new().prefix("fleetgate-").tempdir().unwrap().keep();
        Self {
            // The pause lets the servers that write here be killed first.
            _guardian: Guardian::new("{ sleep 1; rm -rf \"$0\"; }", path.to_str().unwrap()),
            path,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    /// Replaces the file atomically, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.join(name);
        let draft = self.join(format!("{name}.draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, content).unwrap();
        fs::rename(draft, &path).unwrap();
        path.to_str().unwrap().into()
    }

    /// Writes a mounted Secret as the kubelet does, by swapping `..data`.
    pub fn mount(&self, name: &str, keys: &[(&str, &str)]) -> String {
        use std::os::unix::fs::symlink;
        let mount = self.join(name);
        let version = format!("..{}", fastrand::u64(..));
        for (key, value) in keys {
            self.write(&format!("{name}/{version}/{key}"), value);
        }
        let old = fs::canonicalize(mount.join("..data"));
        symlink(&version, mount.join("..data_tmp")).unwrap();
        fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
        for (key, _) in keys {
            let _ = symlink(format!("..data/{key}"), mount.join(key));
        }
        if let Ok(old) = old {
            fs::remove_dir_all(old).unwrap();
        }
        mount.to_str().unwrap().into()
    }
}

impl Default for Folder {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

impl Output {
    /// Asserts that the command succeeded, and returns its standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts that the command exited with 1, and returns its standard output and standard error.
    #[track_caller]
    pub fn failed(self) -> String {
        assert_eq!(self.code, Some(1), "{}{}", self.stdout, self.stderr);
        self.stdout + &self.stderr
    }
}

impl Guardian {
    fn new(cleanup: &str, argument: &str) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("read -r _ || {cleanup}"), argument]).process_group(0);
        Self(
            shell
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        let _ = self.0.stdin.take().map(|mut stdin| stdin.write_all(b"\n"));
        let _ = self.0.wait();
    }
}

pub fn raise_file_limit() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
}

/// Runs a command to its end.
pub async fn run(command: Command, input: impl AsRef<[u8]>) -> Output {
    let what = format!("{command:?}");
    let mut command = tokio::process::Command::from(command);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot run {what}: {error}"));
    let mut stdin = child.stdin.take().unwrap();
    let feed = async move { drop(stdin.write_all(input.as_ref()).await) };
    let output =
        within(&what, async { tokio::join!(feed, child.wait_with_output()).1 }).await.unwrap();
    Output {
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

/// Returns a loopback address with a free port. The port is below the ephemeral range, so that no
/// outgoing connection takes it before its server does.
pub fn free_address() -> SocketAddr {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..20_000).into());
    let candidates = std::iter::repeat_with(|| 12_000 + NEXT.fetch_add(1, Relaxed) % 20_000);
    let mut addresses =
        candidates.take(20_000).map(|port| (Ipv4Addr::LOCALHOST, port as u16).into());
    // Test each port by connecting. Binding would make a listener that a concurrent fork could
    // inherit and keep open.
    addresses.find(|address| TcpStream::connect(address).is_err()).expect("a free port")
}
