#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // Freed memory goes back within 10 ms, not a second. Otherwise the peak creeps up with the length of a load.
    // SAFETY: no other thread is running yet.
    unsafe { libmimalloc_sys::mi_option_set_default(libmimalloc_sys::mi_option_purge_delay, 10) };
    lsnpipe::__main()
}
