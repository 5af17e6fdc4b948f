//! Encodes the x86-64 instructions that the loops need: VEX ones on 256 bits for AVX2, and EVEX ones on 512 for AVX-512.
//!
//! Volume 2 of Intel's Software Developer's Manual defines the encodings.

use crate::backend::cpu::simd::InstructionSet;

/// The general registers in use. A function may overwrite them all, and gets its argument in `rdi`.
#[derive(Clone, Copy)]
pub(super) enum Gpr {
    Rax = 0,
    Rcx = 1,
    Rdx = 2,
    Rsi = 6,
    Rdi = 7,
}

/// The operand that may be in memory.
#[derive(Clone, Copy)]
pub(super) enum RegisterOrMemory {
    /// A vector, mask or general register, by its number.
    Register(u8),
    /// `[base + offset]`.
    At(Gpr, usize),
    /// `[rax + rcx * size]`.
    Element { size: usize },
}

/// An opcode map, a prefix that the opcode implies, and the opcode's byte.
#[derive(Clone, Copy)]
pub(super) struct VectorOpcode(u8, u8, u8);

macro_rules! opcodes {
    ($($name:ident: $prefix:tt $map:tt $byte:literal,)*) => {
        $(pub(super) const $name: VectorOpcode = VectorOpcode(opcodes!(@$map), opcodes!(@$prefix), $byte);)*
    };
    (@NP) => { 0 };
    (@0x66) => { 1 };
    (@0xf3) => { 2 };
    (@0x0f) => { 1 };
    (@0x0f38) => { 2 };
    (@0x0f3a) => { 3 };
}

opcodes! {
    KMOVW: NP 0x0f 0x90,
    VADDPS: NP 0x0f 0x58,
    VANDNPS: NP 0x0f 0x55,
    VANDPS: NP 0x0f 0x54,
    VBLENDMPS: 0x66 0x0f38 0x65,
    VBLENDVPS: 0x66 0x0f3a 0x4a,
    VBROADCASTSS: 0x66 0x0f38 0x18,
    VCMPPS: NP 0x0f 0xc2,
    VDIVPS: NP 0x0f 0x5e,
    VEXTRACTI128: 0x66 0x0f3a 0x39,
    VMASKMOVPS_LOAD: 0x66 0x0f38 0x2c,
    VMASKMOVPS_STORE: 0x66 0x0f38 0x2e,
    VMAXPS: NP 0x0f 0x5f,
    VMINPS: NP 0x0f 0x5d,
    VMOVQ_STORE: 0x66 0x0f 0xd6,
    VMOVSS_STORE: 0xf3 0x0f 0x11,
    VMOVUPS_LOAD: NP 0x0f 0x10,
    VMOVUPS_STORE: NP 0x0f 0x11,
    VMULPS: NP 0x0f 0x59,
    VORPS: NP 0x0f 0x56,
    VPACKSSDW: 0x66 0x0f 0x6b,
    VPACKSSWB: 0x66 0x0f 0x63,
    VPBROADCASTB: 0x66 0x0f38 0x78,
    VPERM2F128: 0x66 0x0f3a 0x06,
    VPERMILPS: 0x66 0x0f3a 0x04,
    VPMOVD2M: 0xf3 0x0f38 0x39,
    VPMOVDB: 0xf3 0x0f38 0x31,
    VPMOVM2D: 0xf3 0x0f38 0x38,
    VPMOVZXBD: 0x66 0x0f38 0x31,
    VPSHIFTD: 0x66 0x0f 0x72,
    VSHUFF32X4: 0x66 0x0f3a 0x23,
    VSQRTPS: NP 0x0f 0x51,
    VSUBPS: NP 0x0f 0x5c,
    VXORPS: NP 0x0f 0x57,
}

/// The `reg` fields with which [`VPSHIFTD`] is `vpslld` and `vpsrld`.
pub(super) const SHIFT_LEFT: u8 = 6;
pub(super) const SHIFT_RIGHT: u8 = 2;

/// Instructions on 64-bit general registers.
#[derive(Clone, Copy)]
pub(super) enum ScalarOpcode {
    /// The other operand is the destination.
    AddTo = 0x01,
    Xor = 0x33,
    Cmp = 0x3b,
    Mov = 0x8b,
}

/// After an unsigned comparison.
#[derive(Clone, Copy)]
pub(super) enum JumpIf {
    Below = 0x82,
    NotBelow = 0x83,
    NotZero = 0x85,
}

/// AVX-512's mask register that an instruction obeys.
#[derive(Clone, Copy)]
pub(super) enum WriteMask {
    None,
    Merging(u8),
    Zeroing(u8),
}

pub(super) struct Assembler {
    pub set: InstructionSet,
    pub bytes: Vec<u8>,
}

impl Assembler {
    /// An instruction on whole vectors. `reg` and `source` are the fields that the manual calls `reg` and `vvvv`. An unused
    /// `source` is 0.
    pub fn vector(&mut self, opcode: VectorOpcode, reg: u8, source: u8, other: RegisterOrMemory) -> &mut Self {
        match self.set {
            InstructionSet::Avx2 => self.vex(opcode, [reg, source], other, true),
            InstructionSet::Avx512 => self.evex(opcode, [reg, source], other, WriteMask::None),
        }
    }

    /// A VEX instruction on 256 bits if `is_wide`, and otherwise on 128 or a mask.
    pub fn vex(
        &mut self,
        opcode: VectorOpcode,
        [reg, source]: [u8; 2],
        other: RegisterOrMemory,
        is_wide: bool,
    ) -> &mut Self {
        let VectorOpcode(map, prefix, byte) = opcode;
        let extensions = bit(reg, 3) << 7 | bit(other.number(), 3) << 5;
        self.bytes.extend([
            0xc4,
            !extensions & 0xe0 | map,
            (!source & 15) << 3 | u8::from(is_wide) << 2 | prefix,
            byte,
        ]);
        self.operands(reg, other)
    }

    pub fn evex(
        &mut self,
        opcode: VectorOpcode,
        [reg, source]: [u8; 2],
        other: RegisterOrMemory,
        mask: WriteMask,
    ) -> &mut Self {
        const BITS_512: u8 = 2 << 5;
        let VectorOpcode(map, prefix, byte) = opcode;
        let number = other.number();
        let extensions = bit(reg, 3) << 7 | bit(number, 4) << 6 | bit(number, 3) << 5 | bit(reg, 4) << 4;
        let mask = match mask {
            WriteMask::None => 0,
            WriteMask::Merging(register) => register,
            WriteMask::Zeroing(register) => 0x80 | register,
        };
        self.bytes.extend([0x62, !extensions & 0xf0 | map, (!source & 15) << 3 | 4 | prefix]);
        self.bytes.extend([BITS_512 | bit(!source, 4) << 3 | mask, byte]);
        self.operands(reg, other)
    }

    /// Ends the last instruction with an immediate operand.
    pub fn immediate(&mut self, byte: u8) {
        self.bytes.push(byte);
    }

    pub fn scalar(&mut self, opcode: ScalarOpcode, register: Gpr, other: RegisterOrMemory) {
        self.bytes.extend([0x48, opcode as u8]);
        self.operands(register as u8, other);
    }

    pub fn add(&mut self, register: Gpr, amount: i8) {
        self.bytes.extend([0x48, 0x83]);
        self.operands(0, register.into()).immediate(amount as u8);
    }

    /// Returns what [`aim`](Self::aim) takes.
    pub fn jump(&mut self, condition: JumpIf) -> usize {
        self.bytes.extend([0x0f, condition as u8, 0, 0, 0, 0]);
        self.here()
    }

    pub fn aim(&mut self, jump: usize, target: usize) {
        self.bytes[jump - 4..jump].copy_from_slice(&(target as i32 - jump as i32).to_le_bytes());
    }

    pub fn here(&self) -> usize {
        self.bytes.len()
    }

    /// `vzeroupper`, without which the caller's SSE code would be slow, and `ret`.
    pub fn ret(&mut self) {
        self.bytes.extend([0xc5, 0xf8, 0x77, 0xc3]);
    }

    /// The ModRM byte, and what follows it.
    fn operands(&mut self, reg: u8, other: RegisterOrMemory) -> &mut Self {
        let reg = (reg & 7) << 3;
        match other {
            RegisterOrMemory::Register(number) => self.bytes.push(0xc0 | reg | number & 7),
            RegisterOrMemory::At(base, 0) => self.bytes.push(reg | base as u8),
            RegisterOrMemory::At(base, offset) => {
                self.bytes.push(0x80 | reg | base as u8);
                self.bytes.extend((offset as i32).to_le_bytes());
            }
            RegisterOrMemory::Element { size } => {
                self.bytes.extend([reg | 4, (size.ilog2() as u8) << 6 | (Gpr::Rcx as u8) << 3 | Gpr::Rax as u8]);
            }
        }
        self
    }
}

impl RegisterOrMemory {
    /// Memory is addressed through registers that need no extension bits.
    fn number(self) -> u8 {
        if let Self::Register(number) = self { number } else { 0 }
    }
}

impl From<Gpr> for RegisterOrMemory {
    fn from(register: Gpr) -> Self {
        Self::Register(register as u8)
    }
}

fn bit(number: u8, position: u8) -> u8 {
    number >> position & 1
}
