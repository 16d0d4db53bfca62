//! The real cuBLAS, and calls of an entry point in it or in this crate. The benchmark shares this file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gemm_bi_cublas::constants::*;
use gemm_bi_cublas::entry_points::{ENTRY_POINTS, EntryPoint};
use libloading::Library;

/// More than any function has.
const MAX_PARAMETERS: usize = 24;

/// A function whose parameters are all integers or pointers.
#[derive(Clone, Copy)]
pub struct Function(unsafe extern "C" fn());

impl Function {
    pub fn of(entry_point: &EntryPoint) -> Self {
        Self(entry_point.function)
    }

    pub fn find(library: &Library, name: &str) -> Result<Self> {
        // SAFETY: `call` is unsafe, and states the real signature.
        Ok(Self(*unsafe { library.get(name) }.with_context(|| format!("the library has no {name}"))?))
    }

    /// # Safety
    ///
    /// `values` must be valid arguments of the function.
    pub unsafe fn call(self, values: &[i64]) -> Status {
        let mut padded = [0; MAX_PARAMETERS];
        padded[..values.len()].copy_from_slice(values);
        macro_rules! call_with {
            ($($index:literal)*) => {
                std::mem::transmute::<unsafe extern "C" fn(), unsafe extern "C" fn($(call_with!(@type $index)),*) -> Status>(self.0)($(padded[$index]),*)
            };
            (@type $index:literal) => { i64 };
        }
        // SAFETY: on x86-64 and AArch64 Linux, each such argument takes a register or 8 bytes of stack, which the caller
        // frees. So a function ignores the upper bits of a narrower argument, and any further arguments.
        unsafe { call_with!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23) }
    }
}

pub fn find_entry_point(name: &str) -> &'static EntryPoint {
    ENTRY_POINTS.iter().find(|entry_point| entry_point.name == name).expect("the name is an entry point's")
}

/// Finds a file of the bundle, which is beside this program.
pub fn find_bundled_file(name: &str) -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.with_file_name(name)).filter(|path| path.exists())
}

/// Finds the shared library.
pub fn find_interposer() -> Option<PathBuf> {
    let path = std::env::var_os("GEMM_BI_CUBLAS_LIBRARY").map(PathBuf::from);
    path.or_else(|| find_bundled_file("libgemm_bi_cublas.so"))
}

pub struct Cublas {
    library: Library,
    pub soname: &'static str,
}

/// A handle or a descriptor, and its destructor.
pub struct Object(pub i64, Function);

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the object came from the matching constructor, and cuBLAS is never unloaded.
        unsafe { self.1.call(&[self.0]) };
    }
}

impl Cublas {
    /// Loads it with `RTLD_LOCAL`, as Python does. This needs no GPU.
    pub fn load() -> Option<&'static Self> {
        ["libcublas.so.13", "libcublas.so.12"].into_iter().find_map(|soname| {
            // SAFETY: cuBLAS's constructors have no preconditions.
            Some(&*Box::leak(Box::new(Self { library: unsafe { Library::new(soname) }.ok()?, soname })))
        })
    }

    /// Searches cuBLAS and cuBLASLt.
    pub fn find_function(&self, name: &str) -> Result<Function> {
        Function::find(&self.library, name)
    }

    /// Calls a function, which must succeed. An entry point goes through this crate, as it would in a program.
    ///
    /// # Safety
    ///
    /// `values` must be valid arguments of the function.
    pub unsafe fn call(&self, name: &str, values: &[i64]) -> Result<()> {
        // SAFETY: the caller guarantees the arguments.
        let status = unsafe { self.find_interposed(name)?.call(values) };
        ensure!(status == CUBLAS_STATUS_SUCCESS, "{name}{values:?} returned {status}");
        Ok(())
    }

    fn find_interposed(&self, name: &str) -> Result<Function> {
        let entry_point = ENTRY_POINTS.iter().find(|entry_point| entry_point.name == name);
        entry_point.map_or_else(|| self.find_function(name), |entry_point| Ok(Function::of(entry_point)))
    }

    /// Calls the constructor `name`, whose further parameters are all integers.
    pub fn create_object(&self, name: &str, values: &[i64]) -> Result<Object> {
        let mut object = 0i64;
        // SAFETY: the first parameter is the writable result.
        unsafe { self.call(name, &[&[(&raw mut object).expose_provenance() as i64], values].concat()) }?;
        Ok(Object(object, self.find_interposed(&name.replace("Create", "Destroy"))?))
    }

    /// Creates a `cublasLtMatmulDesc_t` for the parameter `compute_desc`, and a `cublasLtMatrixLayout_t` for any other.
    pub fn create_descriptor(&self, parameter: &str, attributes: &BTreeMap<i32, Vec<u8>>) -> Result<Object> {
        let (prefix, values) = match parameter {
            "compute_desc" => ("cublasLtMatmulDesc", vec![CUBLAS_COMPUTE_32F.into(), CUDA_R_32F.into()]),
            _ => ("cublasLtMatrixLayout", vec![CUDA_R_32F.into(), 1, 1, 1]),
        };
        let descriptor = self.create_object(&format!("{prefix}Create"), &values)?;
        for (attribute, value) in attributes {
            let values =
                [descriptor.0, (*attribute).into(), value.as_ptr().expose_provenance() as i64, value.len() as i64];
            // SAFETY: the descriptor is alive, and `value` has the stated size.
            unsafe { self.call(&format!("{prefix}SetAttribute"), &values) }?;
        }
        Ok(descriptor)
    }
}
