//! The tuning cache's file: round trips, sharing, and files that must be rejected.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use gemm_bi::{
    DeviceInfo, Error, GemmDescriptor, Preference, Result, TuneOptions, TunedBucket, load_tuning_cache, tuning,
    unload_tuning_cache,
};
use proptest::prelude::*;
use proptest::sample::Index;
use tempfile::TempDir;

use crate::tuning::{LAYER, create_device, get_hashed_time, select_schedule, tune_with_times};

/// Tunes the buckets of 33 to 64 tokens, and unloads them.
fn save_layer(device: &DeviceInfo, layer: GemmDescriptor, path: &Path) -> Result<Vec<TunedBucket>> {
    let mut options = TuneOptions::default();
    (options.cache_path, options.min_tokens) = (Some(path.into()), 33);
    tune_with_times(device, &[layer], &options, get_hashed_time).inspect(|_| unload_tuning_cache(device))
}

fn create_cache() -> (TempDir, PathBuf, DeviceInfo) {
    let (directory, device) = (TempDir::new().unwrap(), create_device());
    let path = directory.path().join("tuning.json");
    save_layer(&device, LAYER, &path).unwrap();
    (directory, path, device)
}

#[track_caller]
fn assert_load_fails(device: &DeviceInfo, path: &Path, expected_cause: &str) {
    match load_tuning_cache(device, path) {
        Err(Error::TuningCache { cause, .. }) => assert!(cause.contains(expected_cause), "{cause}"),
        other => panic!("the result is {other:?}"),
    }
    assert_eq!(select_schedule(device, &LAYER), select_schedule(&DeviceInfo::H100, &LAYER));
}

#[test]
fn a_saved_cache_gives_the_tuned_plans() {
    let (_directory, path, device) = create_cache();
    let dw = LAYER.with_shape(20_000, 256, 256).list_backward_passes()[1];
    let buckets =
        [LAYER, LAYER.with_shape(64, 4096, 4095), dw].map(|layer| save_layer(&device, layer, &path).unwrap()).concat();
    // An editor may add a byte order mark and carriage returns.
    fs::write(&path, format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"))).unwrap();
    assert_eq!(load_tuning_cache(&device, &path), Ok(buckets.len()));
    for bucket in buckets {
        assert_eq!(select_schedule(&device, &bucket.descriptor), bucket.schedule);
    }
}

#[test]
fn a_foreign_or_stale_cache_is_reported_and_keeps_its_entries() {
    let (_directory, path, device) = create_cache();
    let other_device = create_device();
    assert_load_fails(&other_device, &path, "no entry for this GPU (sm_90, 132 SMs)");
    let build_prefix = concat!('"', env!("CARGO_PKG_VERSION"), '+');
    let old_text = fs::read_to_string(&path).unwrap().replace(build_prefix, "\"0.0.1+").replace("hopper-", "removed-");
    fs::write(&path, &old_text).unwrap();
    assert_load_fails(&device, &path, "it is stale");

    for device in [device, other_device] {
        save_layer(&device, LAYER, &path).unwrap();
    }
    assert_eq!([device, other_device].map(|device| load_tuning_cache(&device, &path)), [Ok(2), Ok(2)]);
    assert_eq!(fs::read_to_string(&path).unwrap().matches("removed-").count(), old_text.matches("removed-").count());
}

#[test]
fn an_unusable_file_is_reported_and_never_overwritten() {
    let (directory, path, device) = create_cache();
    let text = fs::read_to_string(&path).unwrap();
    let truncations = (1..text.len()).step_by(37).map(|length| (text.as_bytes()[..length].to_vec(), "it is corrupt"));
    for (bytes, cause) in truncations.chain([
        (br#"{"architectures": ["LlamaForCausalLM"]}"#.to_vec(), "another kind of file"),
        (vec![0xFF; 100], "another kind of file"),
        (vec![b'['; 100_000], "another kind of file"),
        (text.replace("version\": 1", "version\": 2").into(), "format version is 2"),
        (text.replace("rows=", "cols=").into(), "is not a schedule"),
    ]) {
        fs::write(&path, &bytes).unwrap();
        assert_load_fails(&device, &path, cause);
        let mut options = TuneOptions::default();
        options.cache_path = Some(path.clone());
        let result = tune_with_times(&device, &[LAYER], &options, |_, _, _| panic!("a schedule was timed"));
        assert!(matches!(result, Err(Error::TuningCache { .. })) && fs::read(&path).unwrap() == bytes, "{cause}");
    }

    fs::File::create(&path).unwrap().set_len(1 << 30).unwrap();
    let missing_path = directory.path().join("missing/tuning.json");
    for (path, cause) in [(&*path, "at most"), (directory.path(), "regular file"), (&missing_path, "No such file")] {
        assert_load_fails(&device, path, cause);
        assert!(save_layer(&device, LAYER, path).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn saving_keeps_a_symbolic_link_its_targets_mode_and_neighbouring_files() {
    let (directory, device) = (TempDir::new().unwrap(), create_device());
    let [target, link, neighbours @ ..] =
        ["cache", "link", "cache.lock", "cache.0.tmp"].map(|name| directory.path().join(name));
    fs::File::create(&target).unwrap().set_permissions(fs::Permissions::from_mode(0o660)).unwrap();
    symlink(&target, &link).unwrap();
    neighbours.iter().for_each(|path| fs::write(path, "unrelated").unwrap());

    save_layer(&device, LAYER, &link).unwrap();
    assert!(link.is_symlink() && neighbours.iter().all(|path| fs::read(path).unwrap() == b"unrelated"));
    assert_eq!(
        (load_tuning_cache(&device, &target), target.metadata().unwrap().permissions().mode() & 0o777),
        (Ok(2), 0o660)
    );
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 4);
}

/// `flock` excludes each open file from the others, so threads contend for it as processes do.
#[test]
fn concurrent_writers_lose_no_entry_and_a_reader_sees_no_partial_file() {
    let (_directory, path, reader_device) = create_cache();
    let (devices, path) = ([create_device(), create_device()], &path);
    std::thread::scope(|scope| {
        let writers = Vec::from_iter((0..6).map(|writer_index| {
            scope.spawn(move || {
                for layer_index in 1..=4 {
                    let layer = LAYER.with_shape(64, 64 * layer_index, 64 + 64 * writer_index);
                    save_layer(&devices[writer_index % 2], layer, path).unwrap();
                }
            })
        }));
        while !writers.iter().all(|writer| writer.is_finished()) {
            assert_eq!(load_tuning_cache(&reader_device, path), Ok(2));
        }
    });
    assert_eq!(devices.map(|device| load_tuning_cache(&device, path)), [Ok(24), Ok(24)]);
}

proptest! {
    #![proptest_config(crate::get_seeded_config(200))]

    #[test]
    fn a_cache_with_any_number_changed_selects_only_candidates(
        number_index: Index, value in prop_oneof![0..300u64, Just(u32::MAX.into()), Just(u64::MAX)],
    ) {
        let (_directory, path, device) = create_cache();
        let mut text = fs::read_to_string(&path).unwrap();
        let is_digit = |character: char| character.is_ascii_digit();
        let entries_start = text.find("\"48\"").unwrap();
        let starts = (entries_start..text.len()).filter(|&index| text[index..].starts_with(is_digit) && !text[..index].ends_with(is_digit));
        let start = *number_index.get(&Vec::from_iter(starts));
        text.replace_range(start..text.len() - text[start..].trim_start_matches(is_digit).len(), &value.to_string());
        fs::write(&path, text).unwrap();

        let is_loaded = load_tuning_cache(&device, &path).is_ok();
        for descriptor in [40, 64].map(|m| LAYER.with_token_count(m)) {
            let schedule = select_schedule(&device, &descriptor);
            let candidates = tuning::candidates(&device, &descriptor, &Preference::default()).unwrap();
            prop_assert!(candidates.iter().any(|candidate| Some(candidate.schedule()) == schedule));
            prop_assert!(is_loaded || schedule == select_schedule(&DeviceInfo::H100, &descriptor));
        }
        unload_tuning_cache(&device);
    }
}
