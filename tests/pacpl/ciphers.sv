// The cipher with each number of rounds that its paper has a vector for.
module ciphers (
    input logic clock, reset_n, start,
    input logic [63:0] plain, tweak, w0, k0,
    output logic done5, done6, done7,
    output logic [63:0] cipher5, cipher6, cipher7
);
  qarma64 #(5) five (.done(done5), .cipher(cipher5), .*);
  qarma64 #(6) six (.done(done6), .cipher(cipher6), .*);
  qarma64 #(7) seven (.done(done7), .cipher(cipher7), .*);
endmodule
