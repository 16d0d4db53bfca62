//! Finds the cuBLAS that a call would have reached without this library.
//!
//! The exports have no symbol version, so they satisfy references to any version of cuBLAS. `RTLD_NEXT` would miss a
//! cuBLAS that was loaded with `RTLD_LOCAL`, and could pass a handle of version 12 to version 13 in a process that has
//! both. So the search starts from the caller's own dependencies.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::{PoisonError, RwLock};

use gemm_bi::ElementType;

use crate::constants::*;
use crate::mapping::arguments::Address;
use crate::mapping::lt::Descriptors;
use crate::mapping::rejection::{Rejection, Result};

/// A loaded shared object.
struct SharedObject(NonNull<c_void>);

impl SharedObject {
    /// It never loads one.
    fn open_loaded(name: &CStr) -> Option<Self> {
        // SAFETY: `name` is a C string, and with RTLD_NOLOAD no constructor runs.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }).map(Self)
    }

    /// `None` for the main program, and for generated code.
    fn open_containing(address: Address) -> Option<Self> {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: `info` is writable and valid when zeroed, and any name in it is a C string.
        unsafe {
            libc::dladdr(address as *const c_void, info.as_mut_ptr());
            let name = info.assume_init().dli_fname;
            if name.is_null() { None } else { Self::open_loaded(CStr::from_ptr(name)) }
        }
    }

    /// Searches the object, and then its dependencies.
    fn find_symbol(&self, name: &CStr) -> Option<Address> {
        find_symbol_in(self.0.as_ptr(), name)
    }

    /// # Safety
    ///
    /// `F` must be the function pointer type of `name`.
    unsafe fn find_function<F>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the caller guarantees the type.
        self.find_symbol(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

impl Drop for SharedObject {
    fn drop(&mut self) {
        // SAFETY: the handle came from dlopen.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

fn find_symbol_in(scope: *mut c_void, name: &CStr) -> Option<Address> {
    // SAFETY: `scope` is an open handle or RTLD_DEFAULT, and `name` is a C string.
    NonNull::new(unsafe { libc::dlsym(scope, name.as_ptr()) }).map(|symbol| symbol.as_ptr() as Address)
}

/// Functions that identify the two libraries, since this one does not export them.
const CUBLAS_MARKER: &CStr = c"cublasGetVersion_v2";
const LT_MARKER: &CStr = c"cublasLtGetVersion";

type Getter<T> = unsafe extern "C" fn(Address, *mut T) -> Status;
type GetAttribute = unsafe extern "C" fn(Address, i32, *mut u8, usize, *mut usize) -> Status;
type CopyVector = unsafe extern "C" fn(Address, i64, Address, i64, Address, i64) -> Status;

/// The functions of a cuBLAS or a cuBLASLt that one call site uses.
pub struct Library {
    /// The entry point's namesake.
    pub function: Address,
    /// Whether the caller is cuBLAS, which implements routines such as TRSM with `cublasLtMatmul`.
    pub is_internal_call: bool,
    version: usize,
    get_stream: Option<Getter<Address>>,
    get_pointer_mode: Option<Getter<i32>>,
    get_math_mode: Option<Getter<i32>>,
    get_sm_count_target: Option<Getter<i32>>,
    copy_f32: Option<CopyVector>,
    copy_f64: Option<CopyVector>,
    get_matmul_attribute: Option<GetAttribute>,
    get_layout_attribute: Option<GetAttribute>,
}

/// The state of a `cublasHandle_t`.
pub struct HandleState {
    pub stream: Address,
    pub pointer_mode: i32,
    pub math_mode: i32,
    pub sm_count_target: i32,
}

impl Library {
    fn find(name: &str, caller: Address) -> Option<Self> {
        let (marker, sonames) = match name.starts_with("cublasLt") {
            true => (LT_MARKER, [c"libcublasLt.so.13", c"libcublasLt.so.12"]),
            false => (CUBLAS_MARKER, [c"libcublas.so.13", c"libcublas.so.12"]),
        };
        let caller = SharedObject::open_containing(caller);
        let object = (caller.as_ref().and_then(|caller| caller.find_symbol(marker)))
            .or_else(|| find_symbol_in(libc::RTLD_DEFAULT, marker))
            .and_then(SharedObject::open_containing)
            .or_else(|| sonames.into_iter().find_map(SharedObject::open_loaded))?;
        let is_cublas = |caller: &SharedObject| {
            caller
                .find_symbol(CUBLAS_MARKER)
                .and_then(SharedObject::open_containing)
                .is_some_and(|cublas| cublas.0 == caller.0)
        };
        // SAFETY: the types are those of cuBLAS's headers.
        let library = unsafe {
            Self {
                function: object.find_symbol(&CString::new(name).ok()?)?,
                is_internal_call: caller.as_ref().is_some_and(is_cublas),
                version: object.find_function::<extern "C" fn() -> usize>(LT_MARKER).map_or(0, |get| get()),
                get_stream: object.find_function(c"cublasGetStream_v2"),
                get_pointer_mode: object.find_function(c"cublasGetPointerMode_v2"),
                get_math_mode: object.find_function(c"cublasGetMathMode"),
                get_sm_count_target: object.find_function(c"cublasGetSmCountTarget"),
                copy_f32: object.find_function(c"cublasScopy_v2_64"),
                copy_f64: object.find_function(c"cublasDcopy_v2_64"),
                get_matmul_attribute: object.find_function(c"cublasLtMatmulDescGetAttribute"),
                get_layout_attribute: object.find_function(c"cublasLtMatrixLayoutGetAttribute"),
            }
        };
        // The functions are cached for the life of the process, so their library must stay loaded.
        std::mem::forget(object);
        Some(library)
    }

    /// # Safety
    ///
    /// `handle` must be null, or a handle of this library.
    pub unsafe fn get_stream(&self, handle: Address) -> Result<Address> {
        // SAFETY: the caller guarantees the handle.
        unsafe { query_handle(self.get_stream, handle) }
    }

    /// # Safety
    ///
    /// As for `get_stream`.
    pub unsafe fn get_handle_state(&self, handle: Address) -> Result<HandleState> {
        // SAFETY: the caller guarantees the handle.
        unsafe {
            Ok(HandleState {
                stream: self.get_stream(handle)?,
                pointer_mode: query_handle(self.get_pointer_mode, handle)?,
                math_mode: query_handle(self.get_math_mode, handle)?,
                sm_count_target: query_handle(self.get_sm_count_target, handle)?,
            })
        }
    }

    /// Enqueues a copy of f32 or f64 values on the handle's stream. Each vector is an address and an increment.
    ///
    /// # Safety
    ///
    /// As for `cublasScopy`.
    pub unsafe fn copy_vector(
        &self,
        handle: Address,
        element: ElementType,
        length: usize,
        [source, destination]: [(Address, i64); 2],
    ) -> Status {
        let copy = if element == ElementType::F64 { self.copy_f64 } else { self.copy_f32 };
        // SAFETY: the caller guarantees the handle and both vectors.
        copy.map_or(CUBLAS_STATUS_NOT_SUPPORTED, |copy| unsafe {
            copy(handle, length as i64, source.0, source.1, destination.0, destination.1)
        })
    }
}

unsafe fn query_handle<T: Default>(getter: Option<Getter<T>>, handle: Address) -> Result<T> {
    let (getter, mut value) = (getter.ok_or_else(|| Rejection::unsupported("a cuBLAS older than 12"))?, T::default());
    // SAFETY: the handle is null or valid, and `value` is writable.
    match unsafe { getter(handle, &mut value) } {
        CUBLAS_STATUS_SUCCESS => Ok(value),
        status => Err(Rejection { status, cause: "the handle is not initialized".into() }),
    }
}

fn read_attribute(getter: Option<GetAttribute>, descriptor: Address, attribute: i32, value: &mut [u8]) {
    if let Some(getter) = getter {
        // SAFETY: the descriptor is a non-null argument of the call, and `value` is writable. The getter fails, and
        // writes nothing, for an attribute that its version lacks.
        unsafe { getter(descriptor, attribute, value.as_mut_ptr(), value.len(), &mut 0) };
    }
}

impl Descriptors for Library {
    fn read_matmul_attribute(&self, descriptor: Address, attribute: i32, value: &mut [u8]) {
        read_attribute(self.get_matmul_attribute, descriptor, attribute, value);
    }

    fn read_layout_attribute(&self, descriptor: Address, attribute: i32, value: &mut [u8]) {
        read_attribute(self.get_layout_attribute, descriptor, attribute, value);
    }

    fn get_version(&self) -> usize {
        self.version
    }
}

/// The library of each return address that has called one entry point.
pub struct CallSites(RwLock<BTreeMap<Address, &'static Library>>);

impl CallSites {
    pub const fn new() -> Self {
        Self(RwLock::new(BTreeMap::new()))
    }

    /// `None` if no loaded cuBLAS has the function `name`.
    pub fn find_library(&self, name: &str, caller: Address) -> Option<&'static Library> {
        let cached = self.0.read().unwrap_or_else(PoisonError::into_inner).get(&caller).copied();
        cached.or_else(|| {
            // The dynamic linker takes its own lock, so this one is not held meanwhile.
            let library = Library::find(name, caller)?;
            let mut libraries = self.0.write().unwrap_or_else(PoisonError::into_inner);
            Some(*libraries.entry(caller).or_insert_with(|| Box::leak(Box::new(library))))
        })
    }
}
