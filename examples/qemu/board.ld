/* Memory that mps2-an385, mps2-an386 and mps3-an547 all have. QEMU loads each section where it runs. */
MEMORY {
  CODE (rx) : ORIGIN = 0x00000000, LENGTH = 512K
  RAM (rw)  : ORIGIN = 0x21000000, LENGTH = 4M
}
ENTRY(on_reset)
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) } > CODE
  .ARM.exidx : { *(.ARM.exidx*) } > CODE
  .rodata : { *(.rodata*) } > RAM  /* a real board has flash for the weights */
  .data : { *(.data*) } > RAM
  .bss : { bss_start = .; *(.bss*) *(COMMON) bss_end = .; } > RAM
  end = .;
  stack_top = ORIGIN(RAM) + LENGTH(RAM);
}
