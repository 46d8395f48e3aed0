//! Compiles a component in a child process, whose time and memory are bounded.
//!
//! A small file can make a compiler run for hours or take all memory, and a thread can't be stopped.
//! The child is this same executable, diverted before its `main`, so a program that uses lsnpipe as
//! a library needs to do nothing for it.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use wasmparser::{Parser, Payload};
use wasmtime::component::Component;
use wasmtime::{Cache, CacheConfig, Config, Engine};

use super::bundled::BUNDLED;
use crate::target::before_main;

/// Marks the child, and holds the seconds of processor time that it may use.
const VARIABLE: &str = "LSNPIPE_INTERNAL_COMPILE";
const DAMAGED: i32 = 3;
const DEEPEST: usize = 32;
const MOST_THREADS: usize = 8;

pub fn engine() -> wasmtime::Result<Engine> {
    let (mut config, mut cache) = (Config::new(), CacheConfig::new());
    // Left to itself, it packs a much-used plugin again so tightly that packing and unpacking take tens of MB.
    cache.with_optimized_compression_level(cache.baseline_compression_level());
    // Without a cache folder, plugins are merely compiled at each start.
    config.epoch_interruption(true).cache(Cache::new(cache).ok());
    // Interpreters have large frames. Only the pages that are touched cost memory.
    config.max_wasm_stack(8 << 20).async_stack_size(10 << 20);
    Engine::new(&config)
}

#[derive(Clone, Copy)]
struct Budget {
    seconds: u64,
    memory: u64,
}

impl Budget {
    fn for_size(bytes: usize) -> Self {
        let bytes = bytes as u64;
        Budget { seconds: (30 + 15 * (bytes >> 20)).min(900), memory: ((384 << 20) + 64 * bytes).min(4 << 30) }
    }
}

/// An error continues a sentence that begins with the plugin's name.
pub fn compile(engine: &Engine, bytes: &[u8]) -> Result<Component, String> {
    check_depth(bytes)?;
    match own_executable().filter(|_| BUNDLED.iter().all(|bundled| bundled.bytes != bytes)) {
        Some(program) => compile_apart(engine, program, bytes, Budget::for_size(bytes.len())),
        None => Component::new(engine, bytes).map_err(|error| damaged(error.root_cause())),
    }
}

fn damaged(why: impl std::fmt::Display) -> String {
    format!("is damaged or only partly written ({why}). Build it again")
}

/// The compiler's memory grows with the square of this.
fn check_depth(bytes: &[u8]) -> Result<(), String> {
    let mut depth = 0;
    for payload in Parser::new(0).parse_all(bytes) {
        match payload.map_err(damaged)? {
            Payload::Version { .. } if depth == DEEPEST => {
                return Err(format!("nests components more than {DEEPEST} deep, which no plugin needs"));
            }
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            _ => {}
        }
    }
    Ok(())
}

/// None where running it would not reach this code, as when lsnpipe is inside a shared library.
#[cfg(target_os = "linux")]
fn own_executable() -> Option<PathBuf> {
    // This link outlives an upgrade that replaces the file.
    let (link, here) = (PathBuf::from("/proc/self/exe"), serve_if_child as *const () as usize);
    let (file, maps) = (link.read_link().ok()?, std::fs::read("/proc/self/maps").ok()?);
    let holds_this_code = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some((usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?).contains(&here))
    };
    let maps = String::from_utf8_lossy(&maps);
    maps.lines().find(|line| holds_this_code(line) == Some(true))?.ends_with(&*file.to_string_lossy()).then_some(link)
}

#[cfg(not(target_os = "linux"))]
fn own_executable() -> Option<PathBuf> {
    std::env::current_exe().ok().filter(|program| program.file_name().is_some_and(|name| name == "lsnpipe"))
}

fn compile_apart(engine: &Engine, program: PathBuf, bytes: &[u8], budget: Budget) -> Result<Component, String> {
    let failed = |error: std::io::Error| format!("could not be compiled, for want of a process to do it in: {error}");
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let mut command = Command::new(program);
    command.env(VARIABLE, budget.seconds.to_string()).env("RAYON_NUM_THREADS", threads.to_string());
    // In a group of its own, it doesn't take a terminal's Ctrl-C for a fault of the plugin.
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().map_err(failed)?;
    let (input, output) = (child.stdin.take(), child.stdout.take());
    let (ended, answer) = std::thread::scope(|scope| {
        let exchange = scope.spawn(move || {
            let mut answer = Vec::new();
            input.map(|mut input| input.write_all(bytes));
            output.map(|mut output| output.read_to_end(&mut answer));
            answer
        });
        let ended = supervise(&mut child, budget);
        let _ = child.kill().and_then(|()| child.wait());
        (ended, exchange.join().unwrap_or_default())
    });
    match ended? {
        // SAFETY: these are the bytes that this executable serialized, with the same engine settings.
        status if status.success() => unsafe { Component::deserialize(engine, answer) }
            .map_err(|error| format!("was compiled, and could not be loaded: {error:#}")),
        status if status.code() == Some(DAMAGED) => Err(damaged(String::from_utf8_lossy(&answer))),
        status if status.signal() == Some(Signal::XCPU.as_raw()) => Err(too_costly(format!("{} s", budget.seconds))),
        status => Err(format!(
            "ended its compiler ({status}). Check that the machine has memory to spare, and build it again"
        )),
    }
}

fn too_costly(limit: String) -> String {
    format!(
        "needs more than {limit} to compile, which is the most for its size. Build it with optimisation, or split its largest functions"
    )
}

fn supervise(child: &mut Child, budget: Budget) -> Result<ExitStatus, String> {
    // The child limits its own processor time. This is for one that waits, and allows for a busy machine.
    let (began, patience) = (Instant::now(), Duration::from_secs(budget.seconds * 20));
    loop {
        match child.try_wait().map_err(|error| format!("lost its compiler: {error}"))? {
            Some(status) => return Ok(status),
            None if own_memory(child.id()) > Some(budget.memory) => {
                return Err(too_costly(format!("{} of memory", ByteSize(budget.memory))));
            }
            None if began.elapsed() > patience => return Err(too_costly(format!("{} s", patience.as_secs()))),
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}

/// What it has touched. A limit on address space would count what allocators merely reserve.
fn own_memory(process: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kilobytes = |name: &str| status.split_once(name)?.1.split_whitespace().next()?.parse::<u64>().ok();
    Some((kilobytes("RssAnon:")? + kilobytes("VmSwap:").unwrap_or(0)) << 10)
}

before_main!(serve_if_child);

extern "C" fn serve_if_child() {
    let Some(seconds) = std::env::var(VARIABLE).ok().and_then(|text| text.parse::<u64>().ok()) else { return };
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let _ = setrlimit(Resource::Cpu, Rlimit { current: Some(seconds), maximum: Some(seconds + 5) });
    // If memory runs out sooner, as in a small container, the kernel ends this process and not the host.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    let compiled = || {
        let mut bytes = Vec::new();
        std::io::stdin().read_to_end(&mut bytes)?;
        Component::new(&engine()?, bytes)?.serialize()
    };
    let (code, answer) = match compiled() {
        Ok(machine_code) => (0, machine_code),
        Err(error) => (DAMAGED, format!("{:.500}", error.root_cause().to_string()).into()),
    };
    let mut stdout = std::io::stdout();
    std::process::exit(stdout.write_all(&answer).and_then(|()| stdout.flush()).map_or(1, |()| code))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    const HEADER: &[u8] = b"\0asm\x0d\0\x01\0";

    fn section(id: u8, contents: &[u8]) -> Vec<u8> {
        let size = (0..4).map(|at| (contents.len() >> (7 * at)) as u8 & 127 | if at < 3 { 128 } else { 0 });
        [id].into_iter().chain(size).chain(contents.iter().copied()).collect()
    }

    /// Each level holds the one below and instantiates it `times` times.
    fn nested(levels: usize, times: u8) -> Vec<u8> {
        let instances = section(5, &[&[times][..], &[0; 3].repeat(times.into())].concat());
        let empty_module = [HEADER, &section(1, b"\0asm\x01\0\0\0"), &section(2, &[1, 0, 0, 0])].concat();
        (0..levels).fold(empty_module, |inner, _| [HEADER, &section(4, &inner), &instances].concat())
    }

    /// This test program is itself a user of the library, with a `main` that knows nothing of the child.
    fn apart(bytes: &[u8], seconds: u64, memory: u64) -> Result<Component, String> {
        compile_apart(&engine().unwrap(), own_executable().unwrap(), bytes, Budget { seconds, memory })
    }

    #[test]
    fn deep_nesting_is_refused_unread() {
        assert!(compile(&engine().unwrap(), &nested(3, 2)).is_ok());
        assert!(compile(&engine().unwrap(), &nested(100, 0)).err().unwrap().contains("more than 32 deep"));
    }

    #[test]
    fn small_component_that_expands_without_end_meets_a_limit() {
        let vast = nested(10, 100);
        assert!(apart(&vast, 60, 16 << 20).err().unwrap().contains("more than 16.0 MiB of memory"));
        assert!(apart(&vast, 1, 2 << 30).err().unwrap().contains("more than 1 s"));
    }

    #[test]
    fn child_reports_what_is_wrong_with_a_component() {
        let dangling = [HEADER, &section(5, &[1, 0, 0, 0])].concat();
        assert!(apart(&dangling, 60, 1 << 30).err().unwrap().contains("unknown component"));
    }
}
