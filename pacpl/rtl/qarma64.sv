// SPDX-License-Identifier: MIT
//
// QARMA-64 encryption with S-box sigma2. See R. Avanzi, "The QARMA Block Cipher Family", 2017.
//
// One round takes one cycle, whatever the data. `done` is high for one cycle, 2 * ROUNDS + 2 edges
// after the one that saw `start`, and `cipher` is then valid. The key must not change meanwhile.
//
// A word is a 4x4 matrix of 4-bit cells in row order, with cell 0 in the top bits.
module qarma64 #(
    parameter int ROUNDS = 5  // At most 7.
) (
    input  logic        clock,
    input  logic        reset_n,
    input  logic        start,
    input  logic [63:0] plain,
    input  logic [63:0] tweak,
    input  logic [63:0] w0,
    input  logic [63:0] k0,
    output logic        done,
    output logic [63:0] cipher
);
  localparam logic [63:0] SIGMA = 64'hb68f_c09e_3745_d21a;
  localparam logic [63:0] SIGMA_INVERSE = 64'h5ed8_ab19_26f0_4c73;
  localparam logic [63:0] TAU = 64'h0b6d_a1c7_5e38_f492;
  localparam logic [63:0] TAU_INVERSE = 64'h05fa_d827_be41_639c;
  localparam logic [63:0] H = 64'h65ef_0123_7cd4_89ab;
  localparam logic [63:0] H_INVERSE = 64'h4567_b108_cdef_9a23;
  localparam logic [63:0] LFSR_CELLS = 64'hff0f_f000_f00f_0f00;
  localparam logic [63:0] ALPHA = 64'hc0ac_29b7_c97c_50dd;
  localparam logic [63:0] LOW_BITS = 64'h1111_1111_1111_1111;
  localparam logic [2:0] MIDDLE = 3'(ROUNDS);

  function automatic logic [63:0] round_constant(input logic [2:0] index);
    case (index)
      3'd1: round_constant = 64'h1319_8a2e_0370_7344;
      3'd2: round_constant = 64'ha409_3822_299f_31d0;
      3'd3: round_constant = 64'h082e_fa98_ec4e_6c89;
      3'd4: round_constant = 64'h4528_21e6_38d0_1377;
      3'd5: round_constant = 64'hbe54_66cf_34e9_0c6c;
      3'd6: round_constant = 64'h3f84_d5b5_b547_0917;
      default: round_constant = '0;
    endcase
  endfunction

  // Cell i of the result is cell indices[i] of `cells`: a shuffle of the state, or an S-box on it.
  function automatic logic [63:0] look_up(input logic [63:0] cells, input logic [63:0] indices);
    for (int i = 0; i < 64; i += 4) look_up[i+:4] = cells[{~indices[i+:4], 2'b00}+:4];
  endfunction

  // By circ(0, rho, rho^2, rho), which is its own inverse.
  function automatic logic [63:0] mix_columns(input logic [63:0] x);
    logic [63:0] once, twice;
    once  = {x[47:0], x[63:48]} ^ {x[15:0], x[63:16]};
    twice = {x[31:0], x[63:32]};
    for (int i = 0; i < 64; i += 4)
      mix_columns[i+:4] = {once[i+:3], once[i+3]} ^ {twice[i+:2], twice[i+2+:2]};
  endfunction

  function automatic logic [63:0] next_tweak(input logic [63:0] x);
    logic [63:0] moved, stepped;
    moved = look_up(x, H);
    stepped = (moved >> 1) & ~(LOW_BITS << 3) | ((moved ^ (moved >> 1)) & LOW_BITS) << 3;
    next_tweak = moved & ~LFSR_CELLS | stepped & LFSR_CELLS;
  endfunction

  function automatic logic [63:0] previous_tweak(input logic [63:0] x);
    logic [63:0] stepped;
    stepped = (x << 1) & ~LOW_BITS | (x ^ (x >> 3)) & LOW_BITS;
    previous_tweak = look_up(x & ~LFSR_CELLS | stepped & LFSR_CELLS, H_INVERSE);
  endfunction

  // `round` counts up to MIDDLE and down again. The reflector shares the first cycle on the way down.
  logic running, returning;
  logic [2:0] round;
  logic [63:0] state, round_tweak;

  logic [63:0] w1, tweakey, added, forward, reflected, substituted, backward;

  always_comb begin
    w1 = {w0[0], w0[63:2], w0[1] ^ w0[63]};
    if (round == MIDDLE) tweakey = round_tweak ^ (returning ? w0 : w1);
    else tweakey = round_tweak ^ k0 ^ round_constant(round) ^ (returning ? ALPHA : '0);

    added = state ^ tweakey;
    forward = look_up(SIGMA, round == 0 ? added : mix_columns(look_up(added, TAU)));

    reflected = look_up(mix_columns(look_up(state, TAU)) ^ k0, TAU_INVERSE);
    substituted = look_up(SIGMA_INVERSE, round == MIDDLE ? reflected : state);
    backward = tweakey ^ (round == 0 ? substituted : look_up(mix_columns(substituted), TAU_INVERSE));

    cipher = state ^ w1;
  end

  always_ff @(posedge clock) begin
    done <= 1'b0;
    if (start) begin
      running <= 1'b1;
      returning <= 1'b0;
      round <= '0;
      state <= plain ^ w0;
      round_tweak <= tweak;
    end else if (running && !returning) begin
      state <= forward;
      if (round == MIDDLE) begin
        returning <= 1'b1;
      end else begin
        round <= round + 1'b1;
        round_tweak <= next_tweak(round_tweak);
      end
    end else if (running) begin
      state <= backward;
      round <= round - 1'b1;
      round_tweak <= previous_tweak(round_tweak);
      running <= round != 0;
      done <= round == 0;
    end

    if (!reset_n) begin
      running <= 1'b0;
      done <= 1'b0;
    end
  end
endmodule
