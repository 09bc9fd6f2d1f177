(* OCaml's collector finds its roots by looking up each return address on the stack. *)
let rec deep n =
  if n = 0 then (Gc.minor (); Gc.full_major (); []) else let cell = ref n in cell :: deep (n - 1)

let () =
  Printf.printf "%d\n" (List.fold_left (fun sum cell -> sum + !cell) 0 (deep 20000));
  (try ignore (int_of_string "x") with Failure text -> print_endline text);
  Gc.finalise (fun _ -> print_endline "finalised") (ref (Sys.opaque_identity 0));
  Gc.full_major ()
