// A panic through frames that have something to drop. With an argument, it overwrites a return
// address.
use std::{arch::asm, env, panic};

struct Announce(u32);

impl Drop for Announce {
    fn drop(&mut self) {
        print!("{} ", self.0);
    }
}

#[inline(never)]
fn descend(depth: u32) {
    let _announce = Announce(depth);
    if depth == 0 {
        panic!();
    }
    descend(depth - 1);
}

/// Finds the caller's return address by its low bits, and moves it on.
#[inline(never)]
fn overwrite(mut slot: *mut u64, address: u64) {
    unsafe {
        while slot.read_volatile() << 16 != address << 16 {
            slot = slot.add(1);
        }
        slot.write_volatile(slot.read_volatile() + 4);
    }
}

#[inline(never)]
fn corrupt() {
    let (stack, address): (*mut u64, u64);
    unsafe { asm!("mov x0, sp", "mov x1, x30", out("x0") stack, out("x1") address) };
    overwrite(stack, address);
    println!("overwritten");
}

fn main() {
    if env::args().len() > 1 {
        corrupt();
    }
    panic::set_hook(Box::new(|_| print!("panic ")));
    println!("{} done", panic::catch_unwind(|| descend(3)).is_err());
}
