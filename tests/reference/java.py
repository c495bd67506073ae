"""`java.util.Random`, and Weka's shuffle."""


class JavaRandom:
    def __init__(self, seed):
        self.state = (seed ^ 0x5DEECE66D) % 2**48

    def draw_bits(self, count):
        self.state = (self.state * 0x5DEECE66D + 11) % 2**48
        return self.state >> (48 - count)

    def draw_int(self):
        return (self.draw_bits(32) + 2**31) % 2**32 - 2**31

    def draw_bounded_int(self, bound):
        if bound.bit_count() == 1:
            return bound * self.draw_bits(31) >> 31
        while True:
            bits = self.draw_bits(31)
            if bits - bits % bound + bound - 1 < 2**31:
                return bits % bound

    def draw_double(self):
        return (self.draw_bits(26) * 2**27 + self.draw_bits(27)) / 2**53


def shuffle_indices(count, generator):
    order = list(range(count))
    for index in range(count - 1, 0, -1):
        other = generator.draw_bounded_int(index + 1)
        order[index], order[other] = order[other], order[index]
    return order
