// Throws, faults and collects garbage on two threads, with objects that only the stacks hold.
using System;
using System.Threading;

static class Managed {
    static int caught, kept;

    static int Descend(int depth) {
        var own = new int[] { depth };
        try {
            if (depth % 2 == 0)
                throw new InvalidOperationException();
            GC.KeepAlive(((string)null).Length);
        } catch (Exception) {
            Interlocked.Increment(ref caught);
        }
        if (depth % 40 == 0)
            GC.Collect();
        return (depth > 0 ? Descend(depth - 1) : 0) + own[0];
    }

    static void Main() {
        var other = new Thread(() => Descend(199));
        other.Start();
        kept = Descend(199);
        other.Join();
        Console.WriteLine("caught " + caught + ", kept " + kept);
    }
}
