//! The cores that the process has, as opposed to those of the thread that calls.

use std::ffi::{CStr, c_int, c_void};
use std::mem;

/// Runs `action` with at least `cores` cores if the process has them. A thread that is pinned to
/// fewer would pass its mask on to every worker that it starts. One that has enough keeps its mask,
/// so a host can still hold a context to one socket.
pub fn unpinned<T>(cores: usize, action: impl FnOnce() -> T) -> T {
    // SAFETY: sysconf takes no pointers.
    let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as usize;
    let Some(own) = CpuSet::of(CALLER).filter(|own| own.count() < cores.min(online)) else {
        return action();
    };
    let mut all = CpuSet::of(std::process::id() as libc::pid_t).unwrap_or(own);
    (0..CpuSet::CAPACITY).filter(|&cpu| own.contains(cpu)).for_each(|cpu| all.insert(cpu));
    add_openmp_places(&mut all);
    all.apply();
    let result = action();
    own.apply();
    result
}

const CALLER: libc::pid_t = 0;

#[derive(Clone, Copy)]
struct CpuSet(libc::cpu_set_t);

impl CpuSet {
    const CAPACITY: usize = 8 * size_of::<libc::cpu_set_t>();

    fn of(thread: libc::pid_t) -> Option<Self> {
        // SAFETY: zeros are an empty set, and its size is given.
        unsafe {
            let mut set = mem::zeroed();
            (libc::sched_getaffinity(thread, size_of_val(&set), &mut set) == 0).then_some(Self(set))
        }
    }

    /// Gives the calling thread this mask. If that fails, it keeps the one that it has.
    fn apply(&self) {
        // SAFETY: the set's size is given.
        unsafe { libc::sched_setaffinity(CALLER, size_of_val(&self.0), &self.0) };
    }

    fn contains(&self, cpu: usize) -> bool {
        // SAFETY: the index is checked.
        cpu < Self::CAPACITY && unsafe { libc::CPU_ISSET(cpu, &self.0) }
    }

    fn insert(&mut self, cpu: usize) {
        if cpu < Self::CAPACITY {
            // SAFETY: the index is checked.
            unsafe { libc::CPU_SET(cpu, &mut self.0) }
        }
    }

    fn count(&self) -> usize {
        (0..Self::CAPACITY).filter(|&cpu| self.contains(cpu)).count()
    }
}

/// Under `OMP_PROC_BIND` an OpenMP runtime pins the main thread as it loads. The mask that the
/// process started with then survives only as that runtime's list of places.
fn add_openmp_places(set: &mut CpuSet) {
    let mut path = [0; libc::PATH_MAX as usize];
    for nth in 0.. {
        let Some(path) = openmp_runtime(nth, &mut path) else { return };
        // SAFETY: RTLD_NOLOAD runs no code, and the signatures are the OpenMP standard's.
        unsafe {
            let runtime = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if runtime.is_null() {
                continue;
            }
            let symbols =
                [c"omp_get_num_places", c"omp_get_place_num_procs", c"omp_get_place_proc_ids"];
            let functions = symbols.map(|name| libc::dlsym(runtime, name.as_ptr()));
            if let Places { count: Some(count), size: Some(size), cpus: Some(cpus) } =
                mem::transmute::<[*mut c_void; 3], Places>(functions)
            {
                let mut ids = [0; CpuSet::CAPACITY];
                for place in 0..count() {
                    if let Some(ids) = ids.get_mut(..size(place) as usize) {
                        cpus(place, ids.as_mut_ptr());
                        ids.iter().for_each(|&cpu| set.insert(cpu as usize));
                    }
                }
            }
            libc::dlclose(runtime);
        }
    }
}

#[repr(C)]
struct Places {
    count: Option<unsafe extern "C" fn() -> c_int>,
    size: Option<unsafe extern "C" fn(c_int) -> c_int>,
    cpus: Option<unsafe extern "C" fn(c_int, *mut c_int)>,
}

/// The path of the `nth` loaded OpenMP runtime. Python's wheels each bring their own, which they
/// rename and load privately, so `dlsym` alone does not find them.
fn openmp_runtime(nth: usize, buffer: &mut [u8]) -> Option<&CStr> {
    struct Search<'a> {
        to_skip: usize,
        path: &'a mut [u8],
    }
    unsafe extern "C" fn visit(
        object: *mut libc::dl_phdr_info,
        _: usize,
        search: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a live object with a C string or null for a name, and our search.
        let (path, search) = unsafe {
            let name = (*object).dlpi_name.as_ref().map_or(c"", |name| CStr::from_ptr(name));
            (name.to_bytes_with_nul(), &mut *search.cast::<Search>())
        };
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
        let is_runtime =
            ["libgomp", "libomp", "libiomp"].iter().any(|stem| name.starts_with(stem.as_bytes()));
        match search.path.get_mut(..path.len()).filter(|_| is_runtime) {
            Some(found) if search.to_skip == 0 => {
                found.copy_from_slice(path);
                return 1;
            }
            Some(_) => search.to_skip -= 1,
            None => {}
        }
        0
    }
    let mut search = Search { to_skip: nth, path: buffer };
    // SAFETY: the search outlives the call. The path is copied out, as `dlopen` could deadlock inside it.
    let found = unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) } != 0;
    CStr::from_bytes_until_nul(buffer).ok().filter(|_| found)
}
