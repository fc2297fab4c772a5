/* A loop whose iterations grow in cost, so that the schedule matters.
 *
 *   cc -O2 -fopenmp examples/openmp_loop.c -o examples/openmp_loop -lm
 *   tune --space examples/openmp_loop.toml --metric 'seconds: (\S+)' -- examples/openmp_loop
 */
#include <math.h>
#include <omp.h>
#include <stdio.h>

int main(void) {
    double began = omp_get_wtime(), sum = 0;
#pragma omp parallel for schedule(runtime) reduction(+ : sum)
    for (int row = 0; row < 6000; row++)
        for (int column = 0; column < row; column++)
            sum += sin(row + column);
    printf("sum: %.3f\nseconds: %.4f\n", sum, omp_get_wtime() - began);
}
