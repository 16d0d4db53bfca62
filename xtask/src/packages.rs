//! Tests each package as a downstream user would, from a directory outside the checkout.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use xshell::{Shell, cmd};

use crate::build::Build;
use crate::cublas;
use crate::dist::{self, SONAME, VERSION};
use crate::tools::{self, toolkit};

/// The oldest supported releases, and the newest.
const PYTORCH_ENVIRONMENTS: [(&str, [&str; 2]); 2] = [
    ("pytorch-oldest", ["torch==2.11.0", "transformers==5.17.0"]),
    ("pytorch-newest", ["torch==2.16.0", "transformers==5.27.1"]),
];
const PYTORCH_TEST_PACKAGES: [&str; 5] = ["accelerate", "compressed-tensors", "expecttest", "numpy", "peft"];

struct PackageTester<'a> {
    /// Its working directory is outside the checkout.
    shell: Shell,
    root: &'a Path,
    /// The golden digest of the examples' row on an H100.
    digest: String,
}

pub fn check_packages(shell: &Shell) -> Result<()> {
    let build = Build::run(shell)?;
    let (tarball, wheel) = (dist::write_distribution(shell, &build)?, dist::write_wheel(shell)?);
    let (root, directory) = (shell.current_dir(), tempfile::tempdir()?);
    let tester = PackageTester {
        shell: shell.clone(),
        root: &root,
        digest: shell.read_file("tests/golden/layer.txt")?.trim().into(),
    };
    tester.shell.change_dir(directory.path());
    tester.shell.set_var("CARGO_TARGET_DIR", root.join("target/outside"));

    let cmake = tools::install(shell, "cmake", &["cmake==4.5.2"])?.join("cmake/data/bin/cmake");
    let prefix = tester.shell.create_dir("moved here")?;
    cmd!(shell, "tar -xzf {tarball} --strip-components=1 -C {prefix}").run()?;
    tester.check_c(&prefix, &cmake, &dist::list_functions(shell)?)?;
    let install_environment = |(name, packages): (&str, [&str; 2])| {
        tools::install(shell, name, &[&packages[..], &PYTORCH_TEST_PACKAGES].concat())
    };
    let environments = PYTORCH_ENVIRONMENTS.into_iter().map(install_environment).collect::<Result<Vec<_>>>()?;
    cublas::check_interposer(&tester.shell, &root, &build, &prefix.join("lib"), &environments)?;
    let url = format!("file://{}", tester.create_repository()?.display());
    tester.check_rust(&url)?;
    tester.check_features(&url)?;
    crate::candle::check_crate(&tester.shell, &environments[0])?;
    tester.check_python(&wheel, &url, &environments)
}

impl PackageTester<'_> {
    fn check_c(&self, prefix: &Path, cmake: &Path, functions: &[String]) -> Result<()> {
        let Self { shell, root, .. } = self;
        for (library, symbol_flag) in [("libgemm_bi.so", "--dynamic"), ("libgemm_bi.a", "--extern-only")] {
            let symbols =
                cmd!(shell, "nm {symbol_flag} --defined-only --format=just-symbols {prefix}/lib/{library}").read()?;
            let mut symbols = Vec::from_iter(symbols.lines().filter(|line| !line.is_empty() && !line.ends_with(':')));
            symbols.sort();
            ensure!(symbols == functions, "{library} exports {symbols:?}");
        }
        dist::check_dynamic_section(shell, &prefix.join("lib"), SONAME)?;
        self.run_released_program(&prefix.join("lib"))?;

        cmd!(shell, "cp -r {root}/examples/c example").run()?;
        let _pkg_config_path = shell.push_env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"));
        let flags = cmd!(shell, "pkg-config --cflags --libs gemm_bi").read()?;
        let flags = shlex::split(&flags).context("cannot parse the output of pkg-config")?;
        cmd!(shell, "cc -std=c99 -pedantic -Wall -Wextra -Werror example/audit.c {flags...} -o audit").run()?;
        let audit = cmd!(shell, "./audit").env("LD_LIBRARY_PATH", prefix.join("lib")).read()?;
        println!("{audit}");
        ensure!(audit.contains(&self.digest), "the C example printed the wrong digest");

        let toolkit = tools::find_toolkit_directory()?;
        let prefix_path = format!("-DCMAKE_PREFIX_PATH={};{}", prefix.display(), toolkit.display());
        let cuda_libraries = format!("-DCMAKE_LIBRARY_PATH={}", root.join("target/kernels").display());
        cmd!(shell, "{cmake} -S example -B build {prefix_path} {cuda_libraries}").run()?;
        cmd!(shell, "{cmake} --build build").run()?;
        ["build/layer", "build/layer_static"]
            .iter()
            .try_for_each(|program| Ok(cmd!(shell, "{program}").env_remove("LD_LIBRARY_PATH").run()?))
    }

    /// Links a program against release 0.1.0's header and unversioned SONAME, and runs it on the current library.
    fn run_released_program(&self, library_directory: &Path) -> Result<()> {
        let Self { shell, root, .. } = self;
        let header = shell.read_file(root.join("tests/abi/v0.1.0/gemm_bi.h"))?;
        let names = header.split(char::is_whitespace).filter_map(|word| word.split_once('(')).map(|(name, _)| name);
        let stubs = BTreeSet::from_iter(
            names.filter(|name| name.starts_with("gemm_bi_")).map(|name| format!("void {name}(void) {{}}\n")),
        );
        shell.write_file("released/stubs.c", String::from_iter(stubs))?;
        cmd!(shell, "cc -shared -fPIC released/stubs.c -Wl,-soname,libgemm_bi.so -o released/libgemm_bi.so").run()?;
        cmd!(
            shell,
            "cc -std=c99 -Wall -Wextra -Werror -I {root}/tests/abi/v0.1.0 {root}/tests/abi/released.c -L released -lgemm_bi
             -o released/program"
        )
        .run()?;
        Ok(cmd!(shell, "released/program").env("LD_LIBRARY_PATH", library_directory).run()?)
    }

    /// Creates a git repository that holds a snapshot of the working tree.
    fn create_repository(&self) -> Result<PathBuf> {
        let (Self { shell, root, .. }, directory) = (self, self.shell.create_dir("repository")?);
        let _directory_guard = shell.push_dir(&directory);
        cmd!(shell, "git init --quiet").run()?;
        cmd!(shell, "git --work-tree={root} add --all").run()?;
        cmd!(shell, "git -c user.name=gemm-bi -c user.email= commit --quiet --message snapshot").run()?;
        cmd!(shell, "git restore .").run()?;
        Ok(directory)
    }

    fn check_rust(&self, url: &str) -> Result<()> {
        let Self { shell, root, .. } = self;
        // Cargo caches a packaged dependency by its directory and version, so the directory has a random name.
        let crates = ["--allow-dirty", "-p", "gemm-bi-sys", "-p", "gemm-bi"];
        cmd!(shell, "cargo package --manifest-path {root}/Cargo.toml --target-dir packaged {crates...}").run()?;
        for name in ["gemm-bi", "gemm-bi-sys"] {
            cmd!(shell, "tar -xzf packaged/package/{name}-{VERSION}.crate").run()?;
        }
        let packaged = format!(
            "{{ path = '../gemm-bi-{VERSION}' }}\n[patch.crates-io]\ngemm-bi-sys = {{ path = '../gemm-bi-sys-{VERSION}' }}"
        );
        for source in [packaged, format!("{{ git = '{url}' }}")] {
            shell.remove_path("project")?;
            let manifest =
                format!("[package]\nname = 'project'\nedition = '2024'\n[dependencies]\ngemm-bi = {source}\n");
            shell.write_file("project/Cargo.toml", manifest)?;
            shell.write_file("project/src/main.rs", shell.read_file(root.join("gemm-bi/examples/layer.rs"))?)?;
            // A cached build without kernels must not be reused.
            cmd!(shell, "cargo build --manifest-path project/Cargo.toml --package gemm-bi-sys")
                .env("DOCS_RS", "1")
                .run()?;
            cmd!(shell, "cargo run --manifest-path project/Cargo.toml").run()?;
        }
        Ok(())
    }

    /// Builds with no feature and no nvcc, and with the `cuda` feature alone.
    fn check_features(&self, url: &str) -> Result<()> {
        let Self { shell, root, .. } = self;
        let nvcc = toolkit::find_nvcc().map_err(|message| anyhow!(message))?;
        for (name, features, nvcc) in [("without_cuda", "", Path::new("absent")), ("without_families", "'cuda'", &nvcc)]
        {
            let dependency =
                format!("gemm-bi = {{ git = '{url}', default-features = false, features = [{features}] }}");
            shell.write_file(
                format!("{name}/Cargo.toml"),
                format!("[package]\nname = '{name}'\nedition = '2024'\n[dependencies]\n{dependency}\n"),
            )?;
            shell.write_file(
                format!("{name}/src/main.rs"),
                shell.read_file(root.join(format!("tests/packages/{name}.rs")))?,
            )?;
            let command = cmd!(shell, "cargo run --manifest-path {name}/Cargo.toml").env_remove("GEMM_BI_KERNELS_DIR");
            command.env("NVCC", nvcc).env("GEMM_BI_ARCHS", "80").run()?;
        }
        Ok(())
    }

    fn check_python(&self, wheel: &Path, url: &str, environments: &[PathBuf]) -> Result<()> {
        let Self { shell, root, .. } = self;
        cmd!(shell, "python3 -m venv --system-site-packages environment").run()?;
        let python = shell.current_dir().join("environment/bin/python");
        cmd!(shell, "{python} -m pip install --quiet pytest").run()?;
        for source in [format!("git+{url}#subdirectory=python"), wheel.display().to_string()] {
            cmd!(shell, "{python} -m pip install --quiet --force-reinstall --no-deps {source}").run()?;
            cmd!(shell, "{python} -m pytest -q -rs -p no:cacheprovider {root}/python/tests/test_package.py").run()?;
        }
        for packages in environments {
            cmd!(shell, "{python} -m pytest -q -rs -p no:cacheprovider {root}/python/tests")
                .env("PYTHONPATH", packages)
                .run()?;
        }
        Ok(())
    }
}
