/* The least of a library with GPU code, for a processor whose compiler is not at hand. */
    .section .nv_fatbin, "a"
    .balign 8
container:
    .incbin "code.fatbin"
    .section .nvFatBinSegment, "aw"
    .balign 8
    .long 0x466243b1, 1
    .quad container, 0
