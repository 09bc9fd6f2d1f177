# Runs in the guest, with Debian's own compilers: builds what is here into the directory $1, with
# the branch protection $2.
cp "${0%/*}"/* /tmp
cd /tmp
g++ -O2 -mbranch-protection="$2" contexts.cc -lboost_context -o "$1/contexts"
[[ $(ocamlc -version) > 5 ]] || cp collector.ml effects.ml # Which needs OCaml 5.
ocamlc effects.ml -o "$1/effects.byte"
ocamlopt effects.ml -o "$1/effects"
rust=(-C prefer-dynamic -C linker=gcc -Z crate-attr='feature(backtrace)')
[ "$2" = none ] || rust+=(-Z branch-protection=pac-ret)
RUSTC_BOOTSTRAP=1 rustc "${rust[@]}" panics.rs -o "$1/panics"
/usr/lib/jvm/java-??-openjdk-arm64/bin/javac -J-XX:TieredStopAtLevel=1 -d "$1" Threads.java
