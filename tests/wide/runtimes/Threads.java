import java.util.ArrayList;
import java.util.concurrent.atomic.AtomicLong;

/** HotSpot compiles, handles faults by signal, walks native frames and copies threads' stacks. */
public class Threads {
    static int forever(int depth) {
        return forever(depth + 1) + 1;
    }

    static int length(int[] array) {
        try {
            return array.length;
        } catch (NullPointerException error) {
            return -1;
        }
    }

    /** Virtual threads came with Java 21. */
    static Thread start(Runnable work, boolean virtual) throws Exception {
        if (virtual && Runtime.version().feature() >= 21)
            return (Thread) Thread.class.getMethod("startVirtualThread", Runnable.class).invoke(null, work);
        var thread = new Thread(work);
        thread.start();
        return thread;
    }

    public static void main(String[] arguments) throws Exception {
        long sum = 0;
        for (int i = 0; i < 200_000; i++)
            sum += length(i % 50_000 == 49_999 ? null : new int[i % 5]);
        System.out.println(sum);

        try {
            forever(0);
        } catch (StackOverflowError error) {
            System.out.println("overflow");
        }

        var total = new AtomicLong();
        var threads = new ArrayList<Thread>();
        Runnable work = new Runnable() {
            public void run() {
                for (int i = 0; i < 10; i++) {
                    total.addAndGet(i);
                    Thread.yield();
                }
            }
        };
        for (int i = 0; i < 4; i++)
            threads.add(start(work, i % 2 == 0));
        System.gc();
        for (Thread thread : threads)
            thread.join();
        System.out.println(total);
    }
}
