use std::process::Command;

use postroad_testbed::Process;

fn shell(script: &str) -> Process {
    Process::spawn(Command::new("sh").args(["-c", script]))
}

#[test]
fn output_and_status_are_collected() {
    let process = shell("echo out; echo err >&2; exit 3");
    assert_eq!(process.wait().code(), Some(3));
    assert_eq!((process.stdout(), process.stderr()), ("out\n".into(), "err\n".into()));
}

#[test]
#[should_panic(expected = "the reason")]
fn waiting_on_a_dead_process_shows_its_output() {
    shell("echo the reason").wait_for_line("ready");
}

#[cfg(target_os = "linux")]
#[test]
fn a_freeze_returns_once_the_process_stands_still_or_has_ended() {
    let process = shell("exec sleep 600");
    for _ in 0..20 {
        process.freeze();
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.pid())).unwrap();
        assert!(stat.contains(") T "), "{stat}");
        process.thaw();
    }
    process.kill();
    process.freeze();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_killed_test_process_leaves_no_child() {
    const IS_VICTIM: &str = "POSTROAD_TESTBED_VICTIM";
    if std::env::var_os(IS_VICTIM).is_some() {
        let child = shell("exec sleep 600");
        eprintln!("pid={}", child.pid());
        child.wait();
        return;
    }
    let mut this_test = Command::new(std::env::current_exe().unwrap());
    let victim =
        Process::spawn(this_test.args(["leaves_no_child", "--nocapture"]).env(IS_VICTIM, "1"));
    let pid = victim.wait_for_line("pid=").replace("pid=", "");
    // An orphan that nobody reaps stays listed, in state Z.
    let is_running = || {
        std::fs::read_to_string(format!("/proc/{pid}/stat"))
            .is_ok_and(|stat| !stat.contains(") Z "))
    };
    assert!(is_running());
    assert!(victim.resident_bytes() > 0);
    victim.kill();
    postroad_testbed::eventually("the child to die", || !is_running()).await;
}
