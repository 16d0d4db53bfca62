//! Messages on standard error.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::{Mutex, PoisonError};

/// It bounds the output and the memory when a cause includes a shape that keeps changing.
const MAX_DISTINCT_MESSAGES: usize = 256;

/// Prints a line in one write. A closed standard error does not fail the call.
pub fn print_message(message: &str) {
    let _ = std::io::stderr().write_all(format!("gemm-bi: {message}\n").as_bytes());
}

pub fn print_once(message: String) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut printed = PRINTED.lock().unwrap_or_else(PoisonError::into_inner);
    if printed.len() < MAX_DISTINCT_MESSAGES && !printed.contains(&message) {
        print_message(&message);
        printed.insert(message);
        if printed.len() == MAX_DISTINCT_MESSAGES {
            print_message(&format!("messages after these {MAX_DISTINCT_MESSAGES} are omitted"));
        }
    }
}
