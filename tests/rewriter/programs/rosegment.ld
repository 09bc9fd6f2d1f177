/*
 * The layout of GNU ld 2.45's -z separate-code --rosegment, for an older linker: the code is in the
 * first segment, and the unwind tables are in a read-only one after it.
 */
PHDRS
{
	headers PT_PHDR PHDRS;
	interp PT_INTERP;
	code PT_LOAD FILEHDR PHDRS FLAGS(5);
	constants PT_LOAD FLAGS(4);
	data PT_LOAD FLAGS(6);
	dynamic PT_DYNAMIC;
	note PT_NOTE;
	tables PT_GNU_EH_FRAME;
	stack PT_GNU_STACK FLAGS(6);
}

SECTIONS
{
	. = SIZEOF_HEADERS;
	.note.gnu.build-id : { *(.note.gnu.build-id) } :code :note
	.init : { KEEP(*(.init)) } :code
	.plt : { *(.plt) }
	.text : { *(.text .text.*) }
	.fini : { KEEP(*(.fini)) }

	. = ALIGN(0x10000);
	.interp : { *(.interp) } :constants :interp
	.gnu.hash : { *(.gnu.hash) } :constants
	.dynsym : { *(.dynsym) }
	.dynstr : { *(.dynstr) }
	.gnu.version : { *(.gnu.version) }
	.gnu.version_r : { *(.gnu.version_r) }
	.rela.dyn : { *(.rela.init_array .rela.fini_array .rela.got .rela.data* .rela.bss) }
	.rela.plt : { *(.rela.plt) }
	.rodata : { *(.rodata .rodata.*) }
	.eh_frame_hdr : { *(.eh_frame_hdr) } :constants :tables
	.eh_frame : { KEEP(*(.eh_frame)) } :constants
	.gcc_except_table : { *(.gcc_except_table .gcc_except_table.*) }

	. = ALIGN(0x10000);
	.init_array : { KEEP(*(.init_array)) } :data
	.fini_array : { KEEP(*(.fini_array)) }
	.dynamic : { *(.dynamic) } :data :dynamic
	.got : { *(.got) } :data
	.got.plt : { *(.got.plt) }
	.data : { *(.data .data.*) }
	.bss : { *(.bss .bss.*) }
	/DISCARD/ : { *(.note.ABI-tag .note.GNU-stack .note.gnu.property) }
}
