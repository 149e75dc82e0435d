#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| fleetgate::properties::http2_conversation(script));
