// Package interpreter runs AMD machine code on the host, for tests. It takes gfx9 to gfx12.5 code
// objects, with llvm-objdump as its decoder.
//
// It is strict where a card is lenient. An instruction or modifier that it does not know fails the
// load. An access outside an allocation or a block's shared memory fails the launch, as do two waves
// that meet in shared memory with no barrier between them. Fresh registers and shared memory hold junk.
//
// It models neither time nor caches: every access is complete at once, so waits and fences do nothing.
//
// To teach it an instruction, add a line to vectorOps or scalarOps. The types of the function on
// that line say how the operands are read, and its half, packed and dual forms follow from it.
package interpreter
