//! Compiles each unit to a compressed fatbin, named by a hash of all that went into it.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, thread};

use crate::toolkit::{self, Toolkit, Unit};
use crate::{Result, SOURCES, setting};

pub struct Compiler {
    nvcc: PathBuf,
    banner: String,
    pub toolkit: Toolkit,
    cache: PathBuf,
}

impl Compiler {
    pub fn find(out: &Path) -> Result<Self> {
        let in_home = setting("CUDA_HOME").map(|home| Path::new(&home).join("bin/nvcc"));
        let nvcc = setting("NVCC")
            .map(PathBuf::from)
            .or(in_home.filter(|path| path.exists()))
            .unwrap_or_else(|| "nvcc".into());
        let name = nvcc.to_string_lossy();
        let output = Command::new(&nvcc)
            .arg("--version")
            .output()
            .map_err(|error| toolkit::unusable(&name, &format!("did not run: {error}")))?;
        let banner = String::from_utf8_lossy(&output.stdout).into_owned();
        let toolkit = Toolkit::new(&name, &banner, setting("CUSTOM_SDPA_CUDA_ARCHS").as_deref())?;

        let cache = setting("CUSTOM_SDPA_KERNEL_CACHE").map_or_else(|| out.into(), PathBuf::from);
        fs::create_dir_all(&cache)?;
        Ok(Self { nvcc, banner, toolkit, cache: cache.canonicalize()? })
    }

    /// Returns the fatbin of each unit.
    pub fn compile_all(&self, units: &[Unit]) -> Result<Vec<PathBuf>> {
        let images = units.iter().map(|unit| self.image_path(unit)).collect::<Result<Vec<_>>>()?;

        let queue = Mutex::new(units.iter().zip(&images).filter(|job| !job.1.exists()));
        let next = || queue.lock().ok()?.next();
        let work = || std::iter::from_fn(next).try_for_each(|job| self.compile(job.0, job.1));
        let jobs: usize = env::var("NUM_JOBS")?.parse()?;
        thread::scope(|scope| {
            let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().map_err(|_| "a compile job panicked")?)
        })?;
        Ok(images)
    }

    fn image_path(&self, unit: &Unit) -> Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        (&self.banner, self.toolkit.flags(), self.toolkit.targets(unit.chips)).hash(&mut hasher);
        hash_with_includes(&unit.source, &mut Vec::new(), &mut hasher)?;
        let stem = unit.source.file_stem().unwrap_or_default().display();
        Ok(self.cache.join(format!("{stem}-{:016x}.fatbin", hasher.finish())))
    }

    fn compile(&self, unit: &Unit, image: &Path) -> Result<()> {
        // Builds may share the cache. One of them compiles an image while the others wait, and it
        // gets its name only once it is whole.
        let lock = File::create(image.with_extension("lock"))?;
        lock.lock()?;
        if image.exists() {
            return Ok(());
        }
        let partial = image.with_extension("partial");
        let output = Command::new(&self.nvcc)
            // The compilers chase pointers through large heaps, and huge pages speed that up.
            .env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000")
            .args(self.toolkit.flags())
            .args(self.toolkit.targets(unit.chips))
            .args(["-I", SOURCES, "-o"])
            .args([&partial, &unit.source])
            .output()?;
        let messages = String::from_utf8_lossy(&output.stderr);
        if !output.status.success() {
            return Err(format!("nvcc failed on {}:\n{messages}", unit.source.display()).into());
        }
        for line in messages.lines() {
            println!("cargo::warning={line}");
        }
        Ok(fs::rename(partial, image)?)
    }
}

fn hash_with_includes(
    file: &Path,
    seen: &mut Vec<PathBuf>,
    hasher: &mut impl Hasher,
) -> Result<()> {
    let file = file.canonicalize().map_err(|error| format!("{}: {error}", file.display()))?;
    if seen.contains(&file) {
        return Ok(());
    }
    seen.push(file.clone());
    let text = fs::read_to_string(&file)?;
    // Rewording a comment need not cost minutes of compiling.
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    code.for_each(|line| line.hash(hasher));
    let included = |line| str::strip_prefix(line, "#include \"")?.split('"').next();
    for name in text.lines().filter_map(included) {
        let beside = file.with_file_name(name);
        let header = if beside.exists() { beside } else { Path::new(SOURCES).join(name) };
        hash_with_includes(&header, seen, hasher)?;
    }
    Ok(())
}
