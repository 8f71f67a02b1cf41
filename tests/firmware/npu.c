/* The hardware under Arm's own driver. A job goes to a function of the test's, which runs the interpreter. */
#include <stddef.h>

#include "ethosu_device.h"
#include "ethosu_driver.h"

static struct ethosu_driver driver;
static int (*run_job)(const void *payload, int bytes, const uint64_t *bases, const size_t *sizes, int count);
static bool succeeded;
int holds_interrupt; /* so that a job seems to run until the test ends it */
void (*on_cache)(const char *operation, const void *start, size_t bytes);

int attach_npu(void *job, void *cache, void *fast_memory, size_t fast_bytes)
{
    run_job = job;
    on_cache = cache;
    return ethosu_init(&driver, NULL, fast_memory, fast_bytes, 1, 1);
}

void interrupt(void) { ethosu_irq_handler(&driver); }

void ethosu_dev_run_command_stream(struct ethosu_device *dev, const uint8_t *commands, uint32_t bytes,
    const uint64_t *bases, int count)
{
    succeeded = run_job(driver.job.custom_data_ptr, driver.job.custom_data_size, bases, driver.job.base_addr_size, count);
    if (!holds_interrupt)
        interrupt();
}

bool ethosu_dev_handle_interrupt(struct ethosu_device *dev) { return succeeded; }
bool ethosu_dev_init(struct ethosu_device *dev, void *registers, uint32_t secure, uint32_t privileged) { return true; }
bool ethosu_dev_verify_optimizer_config(struct ethosu_device *dev, uint32_t config, uint32_t id) { return true; }
void ethosu_dev_print_err_status(struct ethosu_device *dev) {}
void ethosu_dev_get_hw_info(struct ethosu_device *dev, struct ethosu_hw_info *info) {}
enum ethosu_error_codes ethosu_dev_soft_reset(struct ethosu_device *dev) { return ETHOSU_SUCCESS; }
enum ethosu_error_codes ethosu_dev_set_clock_and_power(struct ethosu_device *dev, enum ethosu_clock_q_request clock,
    enum ethosu_power_q_request power) { return ETHOSU_SUCCESS; }
