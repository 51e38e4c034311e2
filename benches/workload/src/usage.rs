//! Time, CPU and memory, as Linux reports them.

use std::{
    fs::read_to_string,
    time::{Duration, Instant},
};

use crate::{Result, job};

/// The clocks at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub(crate) at: Instant,
    pub(crate) client_cpu: Duration,
    pub(crate) broker_cpu: Duration,
}

impl Usage {
    pub(crate) fn now() -> Result<Self> {
        Ok(Self {
            client_cpu: cpu_time(std::process::id())?,
            broker_cpu: job().broker_pids.iter().map(|&pid| cpu_time(pid)).sum::<Result<_>>()?,
            at: Instant::now(),
        })
    }
}

/// User and system time of all of a process's threads, to the nearest tick.
fn cpu_time(pid: u32) -> Result<Duration> {
    const TICK: Duration = Duration::from_millis(10);
    let stat = read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, after_name) = stat.rsplit_once(") ").ok_or("/proc/PID/stat has no process name")?;
    let ticks = after_name.split(' ').skip(11).take(2).map(|field| Ok(field.parse::<u32>()?));
    Ok(TICK * ticks.sum::<Result<u32>>()?)
}

/// The most memory that this process has had resident, in millions of bytes.
pub(crate) fn peak_megabytes() -> Result<f64> {
    let status = read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = line.ok_or("/proc/self/status has no VmHWM")?.trim_end_matches("kB").trim();
    Ok(kibibytes.parse::<f64>()? * 1024.0 / 1e6)
}
