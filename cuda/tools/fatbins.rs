//! Compiles each `.cu` file to a compressed fatbin, named by a hash of all that went into it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, process, thread};

use crate::{KERNELS, Result, flat_name, setting};

const FLAGS: [&str; 4] = ["-std=c++17", "-fatbin", "-Xfatbin", "-compress-all"];

pub struct Compiler {
    nvcc: PathBuf,
    version: Vec<u8>,
    architectures: Vec<u32>,
    cache: PathBuf,
}

impl Compiler {
    pub fn find(out: &Path) -> Result<Self> {
        let in_home = setting("CUDA_HOME").map(|home| Path::new(&home).join("bin/nvcc"));
        let nvcc = setting("NVCC")
            .map(PathBuf::from)
            .or(in_home.filter(|path| path.exists()))
            .unwrap_or_else(|| "nvcc".into());
        let version = Command::new(&nvcc).arg("--version").output().map_err(|error| {
            format!(
                "the `cuda` feature needs nvcc 12 or later, and `{}` did not run: {error}. Set \
                 NVCC to the compiler or CUDA_HOME to its toolkit, or put it on PATH.",
                nvcc.display()
            )
        })?;

        let list = setting("CUSTOM_SDPA_CUDA_ARCHS").unwrap_or_else(|| "80,90".into());
        let mut architectures = list
            .split(',')
            .map(|item| item.trim().parse().ok().filter(|&number| number >= 80))
            .collect::<Option<Vec<u32>>>()
            .ok_or(format!(
                "CUSTOM_SDPA_CUDA_ARCHS is `{list}`; expected numbers from 80 up, such as 80,90"
            ))?;
        architectures.sort_unstable();

        let cache = setting("CUSTOM_SDPA_KERNEL_CACHE").map_or_else(|| out.into(), PathBuf::from);
        fs::create_dir_all(&cache)?;
        Ok(Self { nvcc, version: version.stdout, architectures, cache: cache.canonicalize()? })
    }

    /// Returns the fatbin of each source.
    pub fn compile_all(&self, sources: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let images = sources.iter().map(|source| self.image_path(source));
        let images = images.collect::<Result<Vec<_>>>()?;

        let queue = Mutex::new(sources.iter().zip(&images).filter(|job| !job.1.exists()));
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

    pub fn newest_architecture(&self) -> u32 {
        self.architectures.last().copied().unwrap_or_default()
    }

    /// Machine code for each architecture, and the newest one's PTX for later chips.
    fn targets(&self, source: &Path) -> Vec<String> {
        if source.starts_with(Path::new(KERNELS).join("sm90")) {
            return vec!["-gencode=arch=compute_90a,code=sm_90a".into()];
        }
        let target = |number| {
            if number == self.newest_architecture() {
                format!("-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]")
            } else {
                format!("-gencode=arch=compute_{number},code=sm_{number}")
            }
        };
        self.architectures.iter().copied().map(target).collect()
    }

    fn image_path(&self, source: &Path) -> Result<PathBuf> {
        let mut texts = BTreeMap::new();
        read_with_includes(source, &mut texts)?;
        let mut hasher = DefaultHasher::new();
        (&self.version, FLAGS, self.targets(source)).hash(&mut hasher);
        texts.values().for_each(|text| text.hash(&mut hasher));
        let name = format!("{}-{:016x}.fatbin", flat_name(source), hasher.finish());
        Ok(self.cache.join(name))
    }

    fn compile(&self, source: &Path, image: &Path) -> Result<()> {
        // Builds may share the cache, so an image gets its name only once it is whole.
        let partial = image.with_extension(format!("{}.partial", process::id()));
        let output = Command::new(&self.nvcc)
            .args(FLAGS)
            .args(self.targets(source))
            .args(["-I", KERNELS, "-o"])
            .args([&partial, source])
            .output()?;
        let messages = String::from_utf8_lossy(&output.stderr);
        if !output.status.success() {
            return Err(format!("nvcc failed on {}:\n{messages}", source.display()).into());
        }
        for line in messages.lines() {
            println!("cargo::warning={line}");
        }
        Ok(fs::rename(partial, image)?)
    }
}

fn read_with_includes(file: &Path, texts: &mut BTreeMap<PathBuf, String>) -> Result<()> {
    let failure = |error| format!("{}: {error}", file.display());
    let file = file.canonicalize().map_err(failure)?;
    let text = fs::read_to_string(&file)?;
    if texts.insert(file.clone(), text.clone()).is_some() {
        return Ok(());
    }
    let included = |line| str::strip_prefix(line, "#include \"")?.split('"').next();
    for name in text.lines().filter_map(included) {
        let beside = file.with_file_name(name);
        let header = if beside.exists() { beside } else { Path::new(KERNELS).join(name) };
        read_with_includes(&header, texts)?;
    }
    Ok(())
}
