// The stub behind every exported name; w9 holds the name's index. It saves the argument registers
// (`Saved` in entry.rs), calls `dispatch`, and jumps to the address returned, or returns if it is 0.
.pushsection .text
.p2align 4
.globl gpuwhy_enter
.hidden gpuwhy_enter
.type gpuwhy_enter, %function
gpuwhy_enter:
    .cfi_startproc
    sub sp, sp, #208
    .cfi_adjust_cfa_offset 208
    stp q0, q1, [sp]
    stp q2, q3, [sp, #32]
    stp q4, q5, [sp, #64]
    stp q6, q7, [sp, #96]
    stp x8, x0, [sp, #128]
    stp x1, x2, [sp, #144]
    stp x3, x4, [sp, #160]
    stp x5, x6, [sp, #176]
    stp x7, x30, [sp, #192]
    .cfi_offset x30, -8
    mov w0, w9
    mov x1, sp
    bl {dispatch}
    mov x16, x0
    ldp q0, q1, [sp]
    ldp q2, q3, [sp, #32]
    ldp q4, q5, [sp, #64]
    ldp q6, q7, [sp, #96]
    ldp x8, x0, [sp, #128]
    ldp x1, x2, [sp, #144]
    ldp x3, x4, [sp, #160]
    ldp x5, x6, [sp, #176]
    ldp x7, x30, [sp, #192]
    .cfi_restore x30
    add sp, sp, #208
    .cfi_adjust_cfa_offset -208
    cbz x16, 2f
    br x16
2:
    mov x0, #0
    ret
    .cfi_endproc
.size gpuwhy_enter, . - gpuwhy_enter
.popsection
