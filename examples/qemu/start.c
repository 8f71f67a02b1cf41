/* Start-up code for QEMU's MPS2 and MPS3 boards. Semihosting carries the output and the exit status to the host. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CCR (*(volatile uint32_t *)0xe000ed14u)
#define CPACR (*(volatile uint32_t *)0xe000ed88u)
#define FAULT_STATUS 99

extern uint8_t bss_start[], bss_end[], stack_top[];
void initialise_monitor_handles(void);
int main(void);

void _fini(void) {} /* exit() calls it, and the C library's own start-up files are left out */

void on_reset(void)
{
#if __ARM_ARCH == 6
    CCR |= 1u << 3; /* QEMU has no M0+ board, so its M3 is told to refuse unaligned accesses as an M0+ does */
#else
    CPACR |= 0xfu << 20; /* turns the FPU and Helium on */
#endif
    __asm volatile("dsb\n\tisb" ::: "memory");
    memset(bss_start, 0, (size_t)(bss_end - bss_start));
    initialise_monitor_handles();
    exit(main());
}

static void on_fault(void)
{
    _exit(FAULT_STATUS);
}

__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*handlers[3])(void); /* reset, NMI, hard fault */
} vectors = {stack_top, {on_reset, on_fault, on_fault}};
